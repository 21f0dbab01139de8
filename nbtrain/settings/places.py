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

# A link that was pasted without its https://, such as "civitai.com/models/4201".
_LINK_WITHOUT_SCHEME = re.compile(r"(www\.)?(civitai\.(com|green|red)|huggingface\.co)/")


def anchor(key: str, kind: PathKind, value: str, folder: Path) -> str:
    """Return the value of the setting `key` in a form that does not depend on the working directory.

    A path becomes absolute, starting at `folder`. A word, preset, Hub id or link stays one, if `kind` allows it.
    """
    if value.lower() in kind.words:
        return value.lower()
    if kind.takes_preset and Path(value) == practice_model():
        return "practice"
    # A model of the user's may have had its name before a preset did.
    is_own = value.lower() in DERIVATIVES and os.path.isfile(folder / value / "model_index.json")
    if kind.takes_preset and value.lower() in PRESETS and not is_own:
        return value.lower()
    if kind.takes_hub_id and _LINK_WITHOUT_SCHEME.match(value):
        return f"https://{value}"
    if kind.takes_hub_id and looks_like_hub_id(value, folder):
        return value
    looks_like_path = "/" in value or "\\" in value or value.endswith(".zip")
    if kind.takes_name and not looks_like_path and not os.path.exists(as_stored(folder / value)):
        return value
    if os.name != "nt" and is_windows_path(value):
        message = f"{key} is the Windows path {value}, which this machine cannot see. Use a path on this machine."
        raise UserError.about(key, message)
    path = Path(os.path.abspath(folder / value))
    if kind.is_created:
        return str(path)
    return str(as_stored(path))
