"""Tokens, from the environment or from the notebook host's secrets. They are only ever held in memory."""

from __future__ import annotations

import os

from nbtrain.core import hosts
from nbtrain.core.text import CLOSING_QUOTES, OPENING_QUOTES

HUB = "HF_TOKEN"
TRACKER_KEYS = {"wandb": "WANDB_API_KEY", "comet_ml": "COMET_API_KEY"}
_remembered: dict[str, str | None] = {}
_read_errors: dict[str, str] = {}


def secret(name: str, fresh: bool = False) -> str | None:
    """Return the secret `name` from the environment or the notebook host, or None if it is not set.

    Asking the host can open a dialog or take ten seconds, so its answer is cached. `fresh` asks again.
    """
    if token := _cleaned(os.environ.get(name)):
        return token
    if not (hosts.on_colab() or hosts.on_kaggle()):
        return None
    if fresh or name not in _remembered:
        try:
            _remembered[name] = _cleaned(hosts.read_secret(name))
            _read_errors[name] = ""
        except hosts.SecretError as error:
            _remembered.setdefault(name, None)
            _read_errors[name] = str(error)
    return _remembered[name]


def hub_token(fresh: bool = False) -> str | None:
    """Return the Hugging Face token from a login, or else from the host's secrets. `fresh` asks the host again."""
    from huggingface_hub import constants, get_token

    has_login = (
        os.environ.get(HUB) or os.environ.get("HUGGING_FACE_HUB_TOKEN") or os.path.exists(constants.HF_TOKEN_PATH)
    )
    token = None
    # Without a login, the Hub client would read Colab's secret only once. It never reads Kaggle's.
    if has_login or not hosts.on_colab():
        token = get_token()
    return token or secret(HUB, fresh)


def for_worker() -> dict[str, str]:
    """Return the secrets read so far as environment variables, because a worker cannot ask Colab itself."""
    return {name: token for name, token in _remembered.items() if token}


def how_to_give(name: str) -> str:
    """Return a sentence that tells the user how to provide the secret `name` on this host."""
    if _read_errors.get(name):
        return _read_errors[name]
    if hosts.on_kaggle():
        return f"Save it as a secret called {name} under Add-ons > Secrets, and tick it for this notebook."
    if hosts.on_colab():
        return f"Save it as a secret called {name} under the key icon, with Notebook access on."
    if name == HUB:
        return "Run `hf auth login`, or set HF_TOKEN."
    return f"Set it as the environment variable {name}."


def forget() -> None:
    """Clear the cached secrets, so that the host is asked again."""
    _remembered.clear()
    _read_errors.clear()


def _cleaned(pasted: str | None) -> str | None:
    """Return a pasted token without quotes, spaces or invisible characters."""
    token = (pasted or "").strip().removeprefix("Bearer ")
    # The HTTP library would reject other characters, and quote the token in its error.
    visible = "".join(character for character in token if "!" <= character <= "~")
    return visible.strip(OPENING_QUOTES + CLOSING_QUOTES) or None
