"""Know a file by its size and hash, without reading gigabytes twice."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, digest, file_digest, files_under, publishing
from nbtrain.models.header import read_header

GLANCE_BYTES = 32 * 2**20
LARGE_BYTES = 16 * 2**20
_CLOCK_TICK_SECONDS = 2
_hashes: dict[str, str] = {}


@dataclass(frozen=True)
class Sum:
    size: int
    sha256: str | None
    """None for an export of format 1, which recorded none."""

    @classmethod
    def of(cls, file: Path) -> Self:
        state = _state(file)
        sha256 = _remembered(file)
        if sha256 is None:
            sha256 = file_digest(file)
            if _state(file) == state:
                _remember(file, sha256)
        return cls(file.stat().st_size, sha256)

    def is_met_by(self, file: Path) -> bool:
        try:
            return file.stat().st_size == self.size and (not self.sha256 or Sum.of(file) == self)
        except OSError:
            return False


Check = Callable[[Sum, Path], bool]


class Glance:
    """A check for listing files. It hashes the first few; the rest pass by their size, unless known to be damaged."""

    def __init__(self) -> None:
        self.left = GLANCE_BYTES
        self.hashed: set[Path] = set()

    def __call__(self, expected: Sum, file: Path) -> bool:
        if file not in self.hashed and 0 <= expected.size <= self.left:
            self.left -= expected.size
            self.hashed.add(file)
        if file in self.hashed:
            return expected.is_met_by(file)
        try:
            same_size = file.stat().st_size == expected.size
            return same_size and (not expected.sha256 or _remembered(file) in (None, expected.sha256))
        except OSError:
            return False


def sums_under(folder: Path) -> dict[str, Sum]:
    return {file.relative_to(folder).as_posix(): Sum.of(file) for file in files_under(folder)}


def whole_size(file: Path) -> int:
    """For format 1, which recorded no sizes: the file's size, or -1 if it is missing or cut off."""
    try:
        if file.suffix == ".safetensors":
            read_header(file)
        return file.stat().st_size or -1
    except (OSError, UserError):
        return -1


def _state(file: Path) -> str:
    """Any write changes this, since no program can set a file's ctime back. Moving the file's folder does not."""
    stat = file.stat()
    return digest(file.name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _remembered(file: Path) -> str | None:
    state = _state(file)
    if state not in _hashes and file.stat().st_size >= LARGE_BYTES:
        with suppress(OSError, ValueError):
            if len(sha256 := (cache_folder() / "hashes" / state).read_text()) == 64:
                _hashes[state] = sha256
    return _hashes.get(state)


def _remember(file: Path, sha256: str) -> None:
    stat, state = file.stat(), _state(file)
    if stat.st_size >= LARGE_BYTES:
        _hashes[state] = sha256
        with suppress(OSError), publishing(cache_folder() / "hashes" / state, durable=False) as aside:
            aside.write_text(sha256)
    elif time.time() - stat.st_ctime > _CLOCK_TICK_SECONDS:  # a write within the same tick would go unseen
        _hashes[state] = sha256
