"""Remove local paths and other private details from settings, configs and messages before they are shared."""

from __future__ import annotations

import re
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from nbtrain.core.text import is_windows_path
from nbtrain.settings.job import POLICIES

# The hosts whose links are public, such as "civitai.com".
_PUBLIC_SITES = re.compile(r"(www\.)?(civitai\.(com|green|red)|huggingface\.co|hf\.co)")
# A path inside a sentence, such as "/home/me/my photos/a.png", "~/photos" or "C:\photos".
_PATH = re.compile(
    r"""(?<![^\s"'=(\[,`])  # at the start of a word, so that a link or a Hub id is none
    (?:/(?=[^\s/]+/) | [~.]\.?[/\\] | [A-Za-z]:[/\\] | \\\\(?=\w))
    (?:[^\s"',;()]|\ (?=[^\s"',;()/\\~.][^\s"',;()]*[/\\]))*  # a space counts if a later part follows
    """,
    re.VERBOSE,
)
_PATH_KEYS = ("_path", "_file", "_dir")


def is_private_place(place: str) -> bool:
    """Return whether `place` is an absolute path, or a link whose query may be a signature that grants access."""
    if "://" not in place:
        return place.startswith(("/", "\\")) or is_windows_path(place)
    return "?" in place and not _PUBLIC_SITES.fullmatch(urlsplit(place).netloc)


def without_private(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without those that are None or that their policy marks as private."""
    private = POLICIES.where(lambda policy: policy.private)
    return {name: value for name, value in settings.items() if value is not None and name not in private}


def holds_path(text: str) -> bool:
    """Return whether there is a path anywhere in `text`."""
    return _PATH.search(text) is not None


def with_short_paths(text: str) -> str:
    """Return `text` with each path in it cut down to its last part."""
    return _PATH.sub(lambda path: f".../{PureWindowsPath(path[0]).name}", text)


def without_folders(loras: str) -> str:
    """Return a list such as "new/a.safetensors at 1, old/a.safetensors at 0.5" with the files' names alone."""
    return ", ".join(lora.rpartition("/")[2] for lora in loras.split(", "))


def is_config(file: Path) -> bool:
    """Return whether a file of a diffusers folder holds settings, and not a vocabulary or weights."""
    return file.name.endswith("config.json") or file.name == "model_index.json"


def config_without_paths(config: Any) -> Any:
    """Return a model's config without the notes, at any depth, of where its files were loaded from."""
    if not isinstance(config, dict):
        return config
    kept = {}
    for key, value in config.items():
        if key.endswith(_PATH_KEYS) and isinstance(value, str):
            continue
        kept[key] = config_without_paths(value)
    return kept
