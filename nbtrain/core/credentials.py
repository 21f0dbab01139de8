"""Tokens, from the environment or from the notebook host's secrets. They are only ever held in memory."""

from __future__ import annotations

import os

from nbtrain.core import hosts
from nbtrain.core.text import CLOSING_QUOTES, OPENING_QUOTES

HUB = "HF_TOKEN"
TRACKER_KEYS = {"wandb": "WANDB_API_KEY", "comet_ml": "COMET_API_KEY"}
_remembered: dict[str, str | None] = {}
_troubles: dict[str, str] = {}


def secret(name: str, fresh: bool = False) -> str | None:
    """Asking the host can open a dialog or take ten seconds, so its answer is kept until a `fresh` one is wanted."""
    if token := _cleaned(os.environ.get(name)):
        return token
    if not (hosts.on_colab() or hosts.on_kaggle()):
        return None
    if fresh or name not in _remembered:
        try:
            _remembered[name], _troubles[name] = _cleaned(hosts.read_secret(name)), ""
        except hosts.SecretError as error:
            _remembered[name], _troubles[name] = _remembered.get(name), str(error)
    return _remembered[name]


def hub_token(fresh: bool = False) -> str | None:
    """A login comes before the host's secret. The Hub client would read Colab's only once, and Kaggle's never."""
    from huggingface_hub import constants, get_token

    has_login = (
        os.environ.get(HUB) or os.environ.get("HUGGING_FACE_HUB_TOKEN") or os.path.exists(constants.HF_TOKEN_PATH)
    )
    asks_the_client = has_login or not hosts.on_colab()
    return (get_token() if asks_the_client else None) or secret(HUB, fresh)


def for_worker() -> dict[str, str]:
    """The secrets read so far, as environment variables. A worker cannot ask Colab."""
    return {name: token for name, token in _remembered.items() if token}


def how_to_give(name: str) -> str:
    if _troubles.get(name):
        return _troubles[name]
    if hosts.on_kaggle():
        return f"Save it as a secret called {name} under Add-ons > Secrets, and tick it for this notebook."
    if hosts.on_colab():
        return f"Save it as a secret called {name} under the key icon, with Notebook access on."
    return "Run `hf auth login`, or set HF_TOKEN." if name == HUB else f"Set it as the environment variable {name}."


def forget() -> None:
    _remembered.clear()
    _troubles.clear()


def _cleaned(pasted: str | None) -> str | None:
    """Without what no header can hold: the HTTP library would quote the token in its error."""
    visible = "".join(sign for sign in (pasted or "").strip().removeprefix("Bearer ") if "!" <= sign <= "~")
    return visible.strip(OPENING_QUOTES + CLOSING_QUOTES) or None
