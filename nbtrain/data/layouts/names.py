"""Find a picture's companions by its name."""

from __future__ import annotations

import posixpath
from collections import defaultdict

from nbtrain.core.text import fold
from nbtrain.data.images import decode


def stem(name: str) -> str:
    """Folded, and the same for a.png and a.jpg.png."""
    bare = posixpath.splitext(fold(name))[0]
    inner, suffix = posixpath.splitext(bare)
    return inner if suffix in decode.SUFFIXES else bare


class Namesakes:
    """Finds a file by its stem: of several with that name, the one whose folders are most like the asker's."""

    def __init__(self, stems: dict[str, str]) -> None:
        """`stems` is by file."""
        self.by_path: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for file, path in stems.items():
            parts = tuple(path.split("/"))
            for start in range(len(parts)):
                self.by_path[parts[start:]].append(file)
            self.by_path["", *parts].append(file)

    def find(self, path: str) -> str | None:
        parts = tuple(path.split("/"))
        found = next(filter(None, map(self.by_path.get, [("", *parts), *(parts[at:] for at in range(len(parts)))])), [])
        return found[0] if len(found) == 1 else None
