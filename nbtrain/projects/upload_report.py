"""Tell the user what an upload has really added, and where each file went."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

from nbtrain.core.findings import summarise
from nbtrain.core.text import counted
from nbtrain.data.images.decode import SUFFIXES
from nbtrain.data.layouts.trees import CAPTION_SUFFIXES
from nbtrain.projects.uploads import Stored

_MOST_NAMED = 4


def describe(stored: Stored, photos: Path) -> list[str]:
    """Return a few sentences about an upload into `photos`."""
    kinds = Counter(map(_kind, stored.added))
    added = ", ".join(counted(count, kind) for kind, count in kinds.most_common())
    said = [f"Added {added}." if added else "Nothing was added."]
    if known := len(stored.files) - len(stored.added):
        said.append(f"{counted(known, 'file')} had been here already.")
    newly_renamed = []
    already_renamed = []
    for name, path in stored.renamed.items():
        line = f"{name} as {os.path.relpath(path, photos)}"
        if path in stored.added:
            newly_renamed.append(line)
        else:
            already_renamed.append(line)
    if already_renamed:
        said.append(f"The project has {_some_of(already_renamed)}.")
    if newly_renamed:
        said.append(f"Stored {_some_of(newly_renamed)}, since other pictures have such names.")
    if stored.attached:
        lines = [f"{name} to {os.path.relpath(path, photos)}" for name, path in stored.attached.items()]
        said.append(f"Gave {_some_of(lines)}.")
    for shelf, earlier in stored.replaced.items():
        names = [os.path.relpath(file, photos.with_name(shelf)) for file in earlier]
        said.append(f"What was in {_some_of(names)} before is now in {shelf}.")
    return said + [f"{line}." for line in summarise(stored.left_out)]


def _kind(file: Path) -> str:
    if file.stem.lower().endswith("-masklabel"):
        return "mask"
    if file.suffix.lower() in SUFFIXES:
        return "picture"
    if file.suffix.lower() in CAPTION_SUFFIXES:
        return "caption"
    return "other file"


def _some_of(lines: list[str]) -> str:
    named = ", ".join(lines[:_MOST_NAMED])
    if len(lines) > _MOST_NAMED:
        return f"{named} and {len(lines) - _MOST_NAMED} more"
    return named
