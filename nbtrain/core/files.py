"""Atomic writes, content hashes and the cache's location."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

GIB = 2**30
LONGEST_NAME = 255  # bytes, on most file systems
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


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

    `durable` also waits for the disk. Cache entries go without, since a damaged one is made again.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    aside, replaced = _partial_name(path), _partial_name(path)
    try:
        yield aside
        if durable:
            for file in aside.rglob("*") if aside.is_dir() else [aside]:
                _flush(file)
        if aside.is_dir() and path.is_dir():
            path.rename(replaced)
        aside.replace(path)
    finally:
        remove(aside)
        remove(replaced)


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


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in [path.absolute(), *path.absolute().parents] if os.path.exists(folder))


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.partial")


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
