"""What a setting that names a place stands for: a word, a preset, a Hub id, a link, or a path on this machine."""

from __future__ import annotations

import os
import re
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import DERIVATIVES, PRESETS
from nbtrain.core.practice import practice_model
from nbtrain.core.text import as_stored, is_windows_path, looks_like_hub_id
from nbtrain.settings.policy import PathKind


def anchor(key: str, kind: PathKind, value: str, folder: Path) -> str:
    if value.lower() in kind.words:
        return value.lower()
    if kind.takes_preset and Path(value) == practice_model():
        return "practice"
    # A model of the user's may have had its name before a preset did.
    is_own = value.lower() in DERIVATIVES and os.path.isfile(folder / value / "model_index.json")
    if kind.takes_preset and value.lower() in PRESETS and not is_own:
        return value.lower()
    if kind.takes_hub_id and re.match(r"(www\.)?(civitai\.(com|green|red)|huggingface\.co)/", value):
        return f"https://{value}"
    if kind.takes_hub_id and looks_like_hub_id(value, folder):
        return value
    if kind.takes_name and not re.search(r"[/\\]|\.zip$", value) and not os.path.exists(as_stored(folder / value)):
        return value
    if os.name != "nt" and is_windows_path(value):
        message = f"{key} is the Windows path {value}, which this machine cannot see. Use a path on this machine."
        raise UserError.about(key, message)
    path = Path(os.path.abspath(folder / value))
    return str(path if kind.is_created else as_stored(path))
