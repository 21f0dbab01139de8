"""Identify files by size and SHA-256, with a cache so that large files are hashed only once."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nbtrain.core.files import cache_folder, digest, file_digest, files_under, publishing

QUICK_CHECK_BYTES = 32 * 2**20
LARGE_BYTES = 16 * 2**20
"""The hash of a file of at least this size is also cached on disk, for other processes."""
_CLOCK_TICK_SECONDS = 2
_SHA256_DIGITS = 64
_hashes: dict[str, str] = {}


@dataclass(frozen=True)
class Checksum:
    """The size and hash of a file."""

    size: int
    sha256: str | None
    """None if only the size is known, as for an export of format 1."""

    @classmethod
    def of(cls, file: Path) -> Self:
        """Return the file's checksum. The file is read only if it has changed since it was last hashed."""
        key = _cache_key(file)
        sha256 = _cached_hash(file)
        if sha256 is None:
            sha256 = file_digest(file)
            if _cache_key(file) == key:  # nothing wrote to it while it was read
                _cache_hash(file, sha256)
        return cls(file.stat().st_size, sha256)

    def matches(self, file: Path) -> bool:
        """Return whether the file has this size and hash. One that cannot be read does not."""
        try:
            if file.stat().st_size != self.size:
                return False
            return not self.sha256 or Checksum.of(file) == self
        except OSError:
            return False


FileCheck = Callable[[Checksum, Path], bool]
"""Decides whether a file is intact: `Checksum.matches`, or a `QuickCheck`."""


class QuickCheck:
    """A check that hashes only the first `QUICK_CHECK_BYTES` that it is shown, so that a large run opens quickly.

    Further files pass if their size is right, unless a cached hash shows them to be damaged.
    """

    def __init__(self) -> None:
        self.bytes_left = QUICK_CHECK_BYTES
        self.hashed: set[Path] = set()

    def __call__(self, expected: Checksum, file: Path) -> bool:
        if file not in self.hashed and 0 <= expected.size <= self.bytes_left:
            self.bytes_left -= expected.size
            self.hashed.add(file)
        if file in self.hashed:
            return expected.matches(file)
        try:
            if file.stat().st_size != expected.size:
                return False
            return not expected.sha256 or _cached_hash(file) in (None, expected.sha256)
        except OSError:
            return False


def checksums_under(folder: Path) -> dict[str, Checksum]:
    """Return the checksum of each file in the folder, at any depth, by its relative path."""
    return {file.relative_to(folder).as_posix(): Checksum.of(file) for file in files_under(folder)}


def _cache_key(file: Path) -> str:
    # Any write changes the key, since no program can set a file's ctime back. Moving the file's folder does not.
    stat = file.stat()
    return digest(file.name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _cached_hash(file: Path) -> str | None:
    key = _cache_key(file)
    if key not in _hashes and file.stat().st_size >= LARGE_BYTES:
        with suppress(OSError, ValueError):
            sha256 = (cache_folder() / "hashes" / key).read_text()
            if len(sha256) == _SHA256_DIGITS:
                _hashes[key] = sha256
    return _hashes.get(key)


def _cache_hash(file: Path, sha256: str) -> None:
    stat = file.stat()
    key = _cache_key(file)
    if stat.st_size >= LARGE_BYTES:
        _hashes[key] = sha256
        with suppress(OSError), publishing(cache_folder() / "hashes" / key, durable=False) as scratch:
            scratch.write_text(sha256)
    elif time.time() - stat.st_ctime > _CLOCK_TICK_SECONDS:  # a write within the same tick would go unseen
        _hashes[key] = sha256
