"""Recognise nbtrain's own runs and pictures when they lie among the photos."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection

from nbtrain.core.pictures import MADE_BY_NBTRAIN
from nbtrain.core.run_folder import FIXED_FOLDERS

MADE_FOR = "made_for"
"""The key of a PNG text chunk in saved crops and contact sheets. Previews and samples have a `seed` instead."""
HEAD_BYTES = {".png": 2**17, ".jpg": 2**12, ".jpeg": 2**12}
"""How much of a file with this extension has to be read to find nbtrain's metadata."""
_SAVED_BY_CHECK = re.compile(r"\d{4,}-.*|contact-sheet.*")  # "0001-dog.png"
_RECORD_START = re.compile(rb'\s*\{\s*"format"\s*:\s*\d')  # '{"format": 3'


def is_own_picture(name: str, head: bytes) -> bool:
    """Return whether a file that starts with `head` is a crop, sheet, preview or sample that nbtrain wrote."""
    if MADE_BY_NBTRAIN.encode() in head:
        return True
    if b"tEXtpixels\0" not in head:
        return False
    # The practice photos have a "pixels" chunk too, so it takes a second sign.
    if b"tEXtseed\0" in head or b"tEXt" + MADE_FOR.encode() + b"\0" in head:
        return True
    return _SAVED_BY_CHECK.fullmatch(posixpath.basename(name)) is not None


def is_run_folder(record_head: bytes, subfolders: Collection[str]) -> bool:
    """Return whether a folder is a run, given the start of its run.json, which may be the caption of a run.png."""
    if _RECORD_START.match(record_head):
        return True
    return any(name in subfolders for name in FIXED_FOLDERS)
