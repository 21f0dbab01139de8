"""Match a picture to its caption or mask by the stem of its name."""

from __future__ import annotations

import posixpath
from collections import defaultdict

from nbtrain.core.text import fold
from nbtrain.data.images import decode


def stem(name: str) -> str:
    """Return a path case-folded and without its extension. It is the same for A.png and a.jpg.png."""
    bare = posixpath.splitext(fold(name))[0]
    inner, suffix = posixpath.splitext(bare)
    if suffix in decode.SUFFIXES:
        return inner
    return bare


def extension(name: str) -> str:
    """Return a file's last extension in lower case, with its dot."""
    return posixpath.splitext(name)[1].lower()


def path_endings(path: str) -> list[str]:
    """Return a path with ever fewer of its folders: "a/b/c", "b/c" and "c"."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class StemIndex:
    """Finds a file by its stem. Of several files with one name, it takes the one whose folders match best."""

    def __init__(self, stems: dict[str, str]) -> None:
        """Index the keys of `stems`, which gives each file's stem."""
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for file, path in stems.items():
            for ending in self._keys(path):
                self._by_ending[ending].append(file)

    def find(self, path: str) -> str | None:
        """Return the file whose stem shares the longest ending with `path`, or None if no single file does."""
        for ending in self._keys(path):
            files = self._by_ending.get(ending, [])
            if len(files) == 1:
                return files[0]
            if files:
                return None
        return None

    @staticmethod
    def _keys(path: str) -> list[str]:
        # With the leading slash, a match of the whole path wins over a longer path that ends in it.
        return path_endings(f"/{path}")
