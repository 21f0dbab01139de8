"""Atomic writes, content hashes and the cache's location."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.core.hosts import require_mounted

GIB = 2**30
LONGEST_NAME = 255  # bytes, on most file systems
# A temporary file or folder, such as ".run.json.1a2b3c4d.partial".
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial")
# One that also names its machine and process, such as ".run.json.0f0f0f0f-4711.1a2b3c4d.partial".
_WRITER = re.compile(r"\..*\.(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})\.[0-9a-f]{8}\.partial")
_ABANDONED_SECONDS = 3600
open_scratch: set[Path] = set()
"""The temporary paths that this process is writing, so that they can be removed if it has to exit at once."""


def cache_folder() -> Path:
    """Return nbtrain's cache folder: `NBTRAIN_CACHE` if it is set, and otherwise the system's usual one."""
    folder = os.environ.get("NBTRAIN_CACHE") or platformdirs.user_cache_dir("nbtrain")
    return Path(folder).expanduser().absolute()


def digest(*parts: Any) -> str:
    """Return a short, stable hash of any values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def publishing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Write a file or folder atomically: yield a temporary path, and rename it to `path` if the block succeeds.

    This replaces a file, but never a folder that holds anything. `durable` also waits until the data is on the disk.
    Cache entries do not need that, because a damaged one is made again.
    """
    with scratch_beside(path) as aside:
        yield aside
        if durable:
            flush(aside)
        aside.replace(path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path in the folder of `path`, and afterwards remove what was written there.

    The name identifies this process, so that `sweep_abandoned` can clean up if the process is killed.
    """
    require_mounted(path.absolute())
    scratch = path.with_name(f".{path.name[:40]}.{_machine()}-{os.getpid()}.{uuid.uuid4().hex[:8]}.partial")
    open_scratch.add(scratch)
    try:
        with explaining_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
    finally:
        remove(scratch)
        open_scratch.discard(scratch)


def flush(path: Path) -> None:
    """Wait until a file, or every file in a folder, is written to the disk."""
    for file in files_under(path):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def files_under(path: Path) -> list[Path]:
    """Return the sorted files of a folder at any depth, or `path` alone if it is a file."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    if path.is_file():
        return [path]
    return []


def numbered(path: Path) -> Iterator[Path]:
    """Yield `path`, and then the same name with -2, -3 and so on, shortened where it would be too long."""
    yield path
    for number in itertools.count(2):
        end = f"-{number}{path.suffix}"
        stem = os.fsencode(path.stem)[: LONGEST_NAME - len(os.fsencode(end))].decode(errors="ignore")
        yield path.with_name(stem + end)


def free_name(path: Path) -> Path:
    """Return `path`, or its first numbered variant that does not exist yet."""
    return next(name for name in numbered(path) if not os.path.lexists(name))


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text to `path` atomically."""
    with publishing(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON, atomically."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Return the value in a JSON file, which may start with a BOM."""
    return json.loads(path.read_text(encoding="utf-8-sig"))


def remove(path: Path) -> None:
    """Delete a file or a whole folder, and ignore any failure."""
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def is_partial(path: Path) -> bool:
    """Return whether `path` has the name of one of nbtrain's temporary files."""
    return _PARTIAL.fullmatch(path.name) is not None


def sweep_partials(folder: Path) -> None:
    """Remove all of nbtrain's temporary files from `folder`. The caller must hold the folder's lock."""
    for path in folder.glob(".*.partial"):
        if is_partial(path):
            remove(path)


def sweep_abandoned(folder: Path) -> None:
    """Remove the partial files in `folder` whose writer is gone. Unlike `sweep_partials`, this needs no lock."""
    with suppress(OSError):
        for path in folder.glob(".*.partial"):
            if is_partial(path) and _is_abandoned(path):
                remove(path)


def _is_abandoned(partial: Path) -> bool:
    writer = _WRITER.fullmatch(partial.name)
    if not writer:
        return True
    if writer["machine"] != _machine():
        # Another machine's processes cannot be seen, so go by the time of the last write.
        last_write = max(path.stat().st_mtime for path in [partial, *files_under(partial)])
        return time.time() - last_write > _ABANDONED_SECONDS
    try:
        return bool(psutil.Process(int(writer["pid"])).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def _machine() -> str:
    """Return an id for this process-id namespace. Containers may share a host name, but not their process ids."""
    return digest(socket.gethostname(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2])[:8]


def nearest_existing(path: Path) -> Path:
    """Return `path` as an absolute path if it exists, and otherwise its closest parent that does."""
    path = path.absolute()
    return next(folder for folder in [path, *path.parents] if os.path.exists(folder))
