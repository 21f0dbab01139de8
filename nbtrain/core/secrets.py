"""Know an access token by its shape, so that none reaches a file, a message or a widget."""

from __future__ import annotations

import os
import re
from typing import Any

from pydantic import BaseModel

from nbtrain.core.errors import UserError

_TOKEN = re.compile(
    # A token stands alone, and is no hexadecimal hash: "laughs_0cc1..." and "hf_0cc1..." are names of files.
    r"(?<![A-Za-z0-9])(?:hf|api_org|gh[pousr])_(?![a-f]*+\d[0-9a-f]*+(?![A-Za-z0-9]))[A-Za-z0-9]{30,}"
    r"|(?<![A-Za-z0-9])(?:hf_oauth|github_pat)_[\w.-]{30,}"
    r"|(?i:(?<=[?&]token=)|(?<=[?&]apikey=)|(?<=[?&]api_key=)|(?<=[?&]access_token=))[\w.-]{16,}"
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)


def holds_token(value: Any) -> bool:
    if isinstance(value, BaseModel):
        return holds_token(dict(value))
    if isinstance(value, dict):
        return holds_token([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(holds_token, value))
    return isinstance(value, str | os.PathLike) and _TOKEN.search(str(value)) is not None


def refuse_tokens(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if holds_token([name, value]):
            raise UserError(
                f"{without_tokens(name)}: this looks like an access token, which nbtrain never stores. Take it out, and"
                " run `hf auth login`, or set HF_TOKEN or CIVITAI_TOKEN as a secret or an environment variable."
            )


def without_tokens(value: Any) -> Any:
    """A text, or values as JSON holds them. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: without_tokens(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_tokens(item) for item in value]
    return _TOKEN.sub("...", value) if isinstance(value, str) else value
