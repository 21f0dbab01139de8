"""Read a recipe's text, JSON and TOML files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.text import decode_text, unfenced
from nbtrain.settings import typed_toml

MOST_BYTES = 4 * 2**20
_PATH_KEYS = (
    "pretrained_model_name_or_path",
    "vae",
    "network_weights",
    "dataset_config",
    "sample_prompts",
    "output_dir",
    "train_data_dir",
    "reg_data_dir",
    "image_dir",
    "conditioning_data_dir",
)
# An opening brace, perhaps after lines such as "// my settings", so that those get the error for invalid JSON.
_JSON_START = re.compile(r"(?:\s|//.*+)*+\{")


def read_text(file: Path) -> str:
    """Return a file's text. Raises `UserError` if it cannot be read or decoded, or is too large for a recipe."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    if len(data) > MOST_BYTES:
        raise UserError(f"{file} is over the limit of {MOST_BYTES >> 20} MiB for a recipe. Is it the right file?")
    return decode_text(data, str(file))


def is_json(text: str) -> bool:
    """Return whether `text` starts as a JSON object does."""
    return _JSON_START.match(unfenced(text)) is not None


def parse_json(text: str, label: str) -> Any:
    """Return the value in `text`. Invalid JSON raises a `UserError` that names `label` and the line."""
    try:
        return json.loads(unfenced(text), strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{label} is not valid JSON: {error}. JSON allows no comments, and no comma before a closing bracket."
            " Fix that line, or save the file again from the tool that wrote it.",
            code="invalid_json",
        ) from None


def read_json_file(file: Path) -> Any:
    """Return the value in a JSON file that belongs to a recipe."""
    return parse_json(read_text(file), str(file))


def parse_config(text: str, label: str) -> dict[str, Any]:
    """Return the settings of kohya's config or data set file, which may be TOML or JSON.

    kohya ignores a config's sections, so they are flattened. A data set's `general` table and the tables in a LoRA's
    `ss_*` metadata are values, and stay whole.
    """
    if is_json(text):
        return _flattened(parse_json(text, label))
    return _flattened(typed_toml.parse(text, _PATH_KEYS, label))


def _flattened(tree: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and name != "general" and not name.startswith("ss_"):
            flat |= value
        else:
            flat[name] = value
    return flat
