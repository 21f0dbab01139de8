"""A stand-in for Kaggle's module, with the refusals of the real one."""

import os

from google.colab import account


class BackendError(Exception):
    pass


class CredentialError(Exception):
    pass


class UserSecretsClient:
    def __init__(self):
        if "KAGGLE_USER_SECRETS_TOKEN" not in os.environ:
            raise CredentialError("no token for the secrets service")

    def get_secret(self, label):
        state = account()
        if state.get("is_offline"):
            raise ConnectionError("the service cannot be reached")
        if label not in state.get("secrets", {}) or label in state.get("withheld", []):
            raise BackendError(f"no secret labelled {label} is attached")
        return state["secrets"][label]
