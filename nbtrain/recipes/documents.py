"""Read a recipe's files, as people save them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.text import decode_text, unfenced
from nbtrain.settings import jobfile

MOST_BYTES = 4 * 2**20
_PATH_KEYS = (
    *("pretrained_model_name_or_path", "vae", "network_weights", "dataset_config", "sample_prompts", "output_dir"),
    *("train_data_dir", "reg_data_dir", "image_dir", "conditioning_data_dir"),
)
_STRING_OR_SPARE = re.compile(r'("(?:\\.|[^"\\])*+"?)|//.*|,(?=\s*+[}\]])')  # comments and last commas


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    if len(data) > MOST_BYTES:
        raise UserError(f"{file} is over the limit of {MOST_BYTES >> 20} MiB for a recipe. Is it the right file?")
    return decode_text(data, str(file))


def is_json(text: str) -> bool:
    return re.match(r"(?:\s|//.*+)*+\{", unfenced(text)) is not None


def parse_json(text: str, label: str) -> Any:
    try:
        return json.loads(_STRING_OR_SPARE.sub(lambda found: found[1] or "", unfenced(text)), strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{label} is not valid JSON: {error}. Save it again from the tool that wrote it.") from None


def read_json_file(file: Path) -> Any:
    return parse_json(read_text(file), str(file))


def parse_config(text: str, label: str) -> dict[str, Any]:
    """kohya's config, whose sections mean nothing, or its data set file; in TOML or JSON."""
    tree = parse_json(text, label) if is_json(text) else jobfile.parse(text, _PATH_KEYS, label)
    return flattened(tree)


def flattened(tree: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        is_a_section = isinstance(value, dict) and name != "general" and not name.startswith("ss_")
        flat |= value if is_a_section else {name: value}
    return flat
