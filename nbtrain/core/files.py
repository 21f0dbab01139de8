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
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial")
_WRITER = re.compile(r"\..*\.(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})\.[0-9a-f]{8}\.partial")
_ABANDONED_SECONDS = 3600
open_scratch: set[Path] = set()
"""What this process is writing now, for when it has to end at once."""


def cache_folder() -> Path:
    return Path(os.environ.get("NBTRAIN_CACHE") or platformdirs.user_cache_dir("nbtrain")).expanduser().absolute()


def digest(*parts: Any) -> str:
    """A short, stable name for any values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def publishing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a place beside `path` to write a file or folder, which takes its name only once the block succeeds.

    It replaces a file, but never a folder that holds anything. `durable` also waits for the disk. Cache entries go
    without, since a damaged one is made again.
    """
    with scratch_beside(path) as aside:
        yield aside
        if durable:
            flush(aside)
        aside.replace(path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a hidden name in the same folder, and afterwards remove what was written there.

    The name tells which process is writing, so that `sweep_abandoned` can remove it if that is killed.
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
    for file in files_under(path):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def files_under(path: Path) -> list[Path]:
    """A folder's files at any depth, or the file itself."""
    return sorted(file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())


def numbered(path: Path) -> Iterator[Path]:
    """`path`, and then its name with -2, -3 and so on."""
    yield path
    for number in itertools.count(2):
        end = f"-{number}{path.suffix}"
        stem = os.fsencode(path.stem)[: LONGEST_NAME - len(os.fsencode(end))].decode(errors="ignore")
        yield path.with_name(stem + end)


def free_name(path: Path) -> Path:
    return next(name for name in numbered(path) if not os.path.lexists(name))


def write_text(path: Path, text: str) -> None:
    with publishing(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def is_partial(path: Path) -> bool:
    return _PARTIAL.fullmatch(path.name) is not None


def sweep_partials(folder: Path) -> None:
    """Remove what a killed `publishing` left in `folder`."""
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
        # Another machine's processes cannot be seen, so only a long silence tells.
        last_write = max(path.stat().st_mtime for path in [partial, *files_under(partial)])
        return time.time() - last_write > _ABANDONED_SECONDS
    try:
        return bool(psutil.Process(int(writer["pid"])).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def _machine() -> str:
    """Name the place in which process ids are valid. Containers may share a host name, but not their ids."""
    return digest(socket.gethostname(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2])[:8]


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in [path.absolute(), *path.absolute().parents] if os.path.exists(folder))
