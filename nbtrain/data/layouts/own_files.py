"""Know nbtrain's own runs and pictures when they lie among the photos."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection

from nbtrain.core.pictures import MADE_BY_NBTRAIN
from nbtrain.core.run_folder import FIXED_FOLDERS

MADE_FOR = "made_for"
"""A note in the PNG files of crops and sheets. Previews and samples have a `seed`."""
HEAD_BYTES = {".png": 2**17, ".jpg": 2**12, ".jpeg": 2**12}
"""By a file's ending: how much of it may hold nbtrain's notes."""
_CHECKS_NAMES = re.compile(r"\d{4,}-.*|contact-sheet.*")
_RECORD_START = re.compile(rb'\s*\{\s*"format"\s*:\s*\d')


def is_own_picture(name: str, head: bytes) -> bool:
    """Return whether a file that starts with `head` is a crop, sheet, preview or sample that nbtrain wrote."""
    if MADE_BY_NBTRAIN.encode() in head:
        return True
    if b"tEXtpixels\0" not in head:
        return False
    # The practice photos have only that note too.
    has_other_notes = b"tEXtseed\0" in head or b"tEXt" + MADE_FOR.encode() + b"\0" in head
    return has_other_notes or _CHECKS_NAMES.fullmatch(posixpath.basename(name)) is not None


def is_run_folder(record_head: bytes, subfolders: Collection[str]) -> bool:
    """Return whether a folder whose run.json starts so is a run. It may as well be the caption of a run.png."""
    return _RECORD_START.match(record_head) is not None or any(name in subfolders for name in FIXED_FOLDERS)
