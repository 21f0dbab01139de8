"""Read the small files that describe a model: its configs, and the licence on its card."""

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
# The YAML between the two "---" lines at the top of a model card.
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_MAX_VALUE_LENGTH = 500


def read_config(file: Path) -> Config:
    """Return a model's JSON config. Raise `UserError` if it is missing or damaged."""
    try:
        return dict(read_json(file))
    except (OSError, ValueError, TypeError):
        raise UserError(f"The model's {file} is missing or damaged. Download the model again.") from None


def read_terms(card: Path, repo: str | None = None) -> Terms:
    """Return the licence fields of a model card, without any that the Hub would refuse on another card."""
    metadata: Any = None
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        front_matter = _FRONT_MATTER.match(card.read_text(encoding="utf-8-sig"))
        if front_matter:
            metadata = yaml.safe_load(front_matter[1])
    if not isinstance(metadata, dict):
        return {}

    terms = {key: _single_word(metadata.get(key)) for key in ("license", "license_name", "license_link")}
    if terms["license"] in ("", "unknown"):
        return {}
    link = terms["license_link"]
    if link and not link.startswith(("https://", "http://")):  # it names a file in the model's own repo
        if repo:
            terms["license_link"] = f"https://huggingface.co/{repo}/blob/main/{link.removeprefix('./')}"
        else:
            del terms["license_link"]
    return {key: value for key, value in terms.items() if value}


def _single_word(value: Any) -> str:
    """Return a YAML value that is one word, alone or in a list. Return "" for anything else."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str) or len(value) > _MAX_VALUE_LENGTH:
        return ""
    if any(character.isspace() for character in value):
        return ""
    return value
