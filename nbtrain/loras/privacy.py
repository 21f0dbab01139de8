"""Decide which of a LoRA's metadata may be passed on with the file."""

from __future__ import annotations

from pathlib import PureWindowsPath

from nbtrain.settings.private import holds_path, without_folders

TAGS_KEY = "ss_tag_frequency"
TAGS_WANTED_KEY = "nbtrain_tags_in_file"
"""Marks a file whose job asked for its tags."""
THUMBNAIL_KEY = "modelspec.thumbnail"
BASE_NAME_KEY = "ss_sd_model_name"
MERGED_FROM_KEY = "modelspec.merged_from"

# Under other keys, trainers store whatever they like, such as their whole config.
_KNOWN_KEYS = ("ss_", "modelspec.", "nbtrain_", "format", "license")
_ABOUT_THE_DATA = (THUMBNAIL_KEY, "ss_datasets", "ss_dataset_dirs", "ss_reg_dataset_dirs")


def without_private_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """Return any trainer's metadata without captions, paths and pictures. Tags stay only if the job asked for them."""
    kept = {}
    for key, text in metadata.items():
        if not key.startswith(_KNOWN_KEYS) or key in _ABOUT_THE_DATA:
            continue
        if key == TAGS_KEY:
            if TAGS_WANTED_KEY in metadata:
                kept[key] = text
        elif key == MERGED_FROM_KEY:
            kept[key] = without_folders(text)
        elif not holds_path(text):
            kept[key] = text
        elif key == BASE_NAME_KEY:
            kept[key] = PureWindowsPath(text).name  # which splits at both kinds of slash
    return kept
