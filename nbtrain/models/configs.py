"""The small files that describe a model: its configs, and the licence on its card."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from nbtrain.core.errors import UserError
from nbtrain.core.families.spec import Config, Terms
from nbtrain.core.files import read_json

CARD = "README.md"


def read_config(file: Path) -> Config:
    try:
        return dict(read_json(file))
    except (OSError, ValueError, TypeError):
        raise UserError(f"The model's {file} is missing or damaged. Download the model again.") from None


def read_terms(card: Path, repo: str | None = None) -> Terms:
    """What a model's card says of its licence. Nothing, unless the Hub would accept it on another card."""
    stated: Any = None
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        if found := re.match(r"\s*---\s*\n(.*?)\n---", card.read_text(encoding="utf-8-sig"), re.DOTALL):
            stated = yaml.safe_load(found[1])
    if not isinstance(stated, dict):
        return {}
    licence, name, link = (_word(stated.get(key)) for key in ("license", "license_name", "license_link"))
    if link and not link.startswith(("https://", "http://")):  # a file of the model's own
        link = f"https://huggingface.co/{repo}/blob/main/{link.removeprefix('./')}" if repo else ""
    terms = {"license": licence, "license_name": name, "license_link": link}
    return {key: value for key, value in terms.items() if value} if licence not in ("", "unknown") else {}


def _word(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, str) and re.fullmatch(r"\S{1,500}", value) else ""
