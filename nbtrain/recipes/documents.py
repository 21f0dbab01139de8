"""Read a recipe's text, JSON, TOML and YAML files."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import without_tokens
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
    "metadata_file",
    "in_json",
    "ae",
    "clip_l",
    "t5xxl",
    "qwen3",
    "dit",
    "text_encoder",
    "image_directory",
    "image_jsonl_file",
    "control_directory",
    "cache_directory",
)
# An opening brace, perhaps after lines such as "// my settings", so that those get the error for invalid JSON.
_JSON_START = re.compile(r"(?:\s|//.*+)*+(?:\[\s*+)?\{")
# A line that opens a YAML table, such as "config:".
_YAML_SECTION = re.compile(r"""(?m)^[ \t\xa0]*+["']?(config|process)["']?:[ \t\xa0]*+(#.*)?\r?$""")
_MOST_ALIASES = 16  # nested ones multiply a document's size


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
    """Return whether `text` starts as a JSON object does, or a list of them."""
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


def read_json_lines(file: Path) -> list[Any]:
    """Return the values in a file that has JSON on each line."""
    return [parse_json(line, str(file)) for line in read_text(file).split("\n") if line.strip()]


def is_yaml(text: str) -> bool:
    """Return whether `text` has a section of ai-toolkit's YAML."""
    return _YAML_SECTION.search(text) is not None


def parse_yaml(text: str, label: str) -> Any:
    """Return the value in `text`, with only JSON's types. Invalid YAML raises a `UserError` that names the line."""
    text = unfenced(text).replace("\u00a0", " ")  # as it is when copied from a web page
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MOST_ALIASES:
            raise ValueError(f"it has over {_MOST_ALIASES} aliases")
        return json.loads(json.dumps(yaml.safe_load(text), default=str))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = str(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # its own text quotes the line
            problem = f"{error.problem} in line {error.problem_mark.line + 1}"
        raise UserError(
            f"{label} is not valid YAML: {without_tokens(problem)}. Indent with spaces, and put a Windows path in"
            " single quotes.",
            code="invalid_yaml",
        ) from None


def parse_document(text: str, label: str) -> dict[str, Any]:
    """Return the tables of a JSON, YAML or TOML config as they are written.

    OneTrainer keeps its concepts and its samples as lists in files of their own. Such a list gets its key.
    """
    if is_json(text):
        tree = parse_json(text, label)
    elif is_yaml(text):
        tree = parse_yaml(text, label)
    else:
        tree = typed_toml.parse(text, _PATH_KEYS, label)
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        return {"samples" if "prompt" in tree[0] else "concepts": tree}
    return {}


def read_document(file: Path) -> dict[str, Any]:
    """Return the tables of a config file as they are written."""
    return parse_document(read_text(file), str(file))


def without_sections(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a config's settings as kohya and musubi-tuner read them, which ignore its sections.

    A data set's `general` table and the tables in a LoRA's `ss_*` metadata are values, and stay whole.
    """
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and name != "general" and not name.startswith("ss_"):
            flat |= value
        else:
            flat[name] = value
    return flat


def dotted(tree: dict[str, Any], sections: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Return the settings with those in the tables called `sections` under names such as "train.lr"."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and name in sections:
            flat |= dotted(value, sections, f"{prefix}{name}.")
        elif value != {}:
            flat[f"{prefix}{name}"] = value
    return flat
