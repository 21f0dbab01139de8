"""Uploaded pairs stay together: sides that were numbered one by one would meet the wrong partners."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from nbtrain.core.files import files_under
from nbtrain.data.images.decode import SUFFIXES
from nbtrain.data.layouts import pair_names
from nbtrain.data.layouts.names import stem


def first_name(home: str) -> str:
    """Without the number that a browser gives a second download."""
    return re.sub(r" ?\(\d+\)$", "", home) or home


def are_paired(pictures: list[str], expects_pairs: bool) -> bool:
    """Whether these are both sides of some pairs or, where pairs are expected, one side in its folder."""
    if not expects_pairs:
        return pair_names.plain_pair(pictures) is not None
    in_a_side = [any(map(pair_names.names_a_side, PurePosixPath(name).parent.parts)) for name in pictures]
    return bool(pictures) and (all(in_a_side) or bool(pair_names.sources_among(pictures)))


def is_a_correction(pictures: list[str], there: set[str], same: set[str]) -> bool:
    """Return whether the uploaded `pictures` plainly correct those in a folder, and are not a second set.

    A second set may have the first one's names, and even its sources. A correction repeats one of its pairs, and
    keeps a side of each pair that it changes.
    `there` are the names that the folder has already, and `same` those that hold the very same picture.
    """
    if sources := pair_names.sources_among(pictures):
        pairs = pair_names.match(sorted(set(pictures) - set(sources)), sources)
        repeats_a_pair = any(same.issuperset(pair) for pair in pairs.items())
        replaces_a_pair = any(there.issuperset(pair) and same.isdisjoint(pair) for pair in pairs.items())
        return repeats_a_pair and not replaces_a_pair
    return len(same) > len(there) / 2


def in_other_formats(new: set[str], uploaded: set[str], folder: Path) -> list[Path]:
    """Such as 2.png, where a correction brings 2.jpg in its place."""
    stems = set(map(stem, new))
    found = {
        file.relative_to(folder).as_posix(): file for file in files_under(folder) if file.suffix.lower() in SUFFIXES
    }
    return [file for name, file in found.items() if stem(name) in stems and name not in uploaded]
