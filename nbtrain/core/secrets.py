"""Recognise access tokens, so that none reaches a file, a message or a widget."""

from __future__ import annotations

import os
import re
from typing import Any

from pydantic import BaseModel

from nbtrain.core.errors import UserError

_TOKEN = re.compile(
    # A Hugging Face or GitHub token, such as "hf_AbC...". It must start a word and not be a hexadecimal hash,
    # because "laughs_0cc1..." and "hf_0cc1..." are file names.
    r"(?<![A-Za-z0-9])(?:hf|api_org|gh[pousr])_(?![a-f]*+\d[0-9a-f]*+(?![A-Za-z0-9]))[A-Za-z0-9]{30,}"
    r"|(?<![A-Za-z0-9])(?:hf_oauth|github_pat)_[\w.-]{30,}"
    # A key in a link's query, such as "?token=0123...".
    r"|(?i:(?<=[?&]token=)|(?<=[?&]apikey=)|(?<=[?&]api_key=)|(?<=[?&]access_token=))[\w.-]{16,}"
    # The login in a link, such as "https://name:password@host".
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)


def holds_token(value: Any) -> bool:
    """Return whether a text, a path, or any container or model of them holds an access token."""
    if isinstance(value, BaseModel):
        return holds_token(dict(value))
    if isinstance(value, dict):
        return holds_token([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(holds_token, value))
    return isinstance(value, str | os.PathLike) and _TOKEN.search(str(value)) is not None


def refuse_tokens(settings: dict[str, Any]) -> None:
    """Raise `UserError`, without repeating the token, if the name or value of any setting holds one."""
    for name, value in settings.items():
        if holds_token([name, value]):
            raise UserError(
                f"{without_tokens(name)}: this looks like an access token, which nbtrain never stores. Take it out, and"
                " run `hf auth login`, or set HF_TOKEN or CIVITAI_TOKEN as a secret or an environment variable.",
                code="holds_token",
            )


def without_tokens(value: Any) -> Any:
    """Return a text or a JSON value with every token replaced by "...". The keys of dicts stay as they are."""
    if isinstance(value, dict):
        return {key: without_tokens(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_tokens(item) for item in value]
    if isinstance(value, str):
        return _TOKEN.sub("...", value)
    return value
