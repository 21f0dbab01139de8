"""A safetensors file's table of contents, read and checked without loading a tensor."""

from __future__ import annotations

import hashlib
import json
import math
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from nbtrain.core.errors import UserError
from nbtrain.core.files import file_digest

_LARGEST_HEADER = 100 * 2**20
_HASHED_WHOLE = 64 * 2**20
_Size = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


@dataclass(frozen=True)
class Header:
    shapes: dict[str, list[int]]
    metadata: dict[str, str]
    dtypes: dict[str, str] = field(default_factory=dict)
    starts: dict[str, int] = field(default_factory=dict)
    size: int = 0
    """Of the whole file."""


@dataclass
class _Entry:
    dtype: str
    shape: Annotated[list[_Size], Field(max_length=64)]
    data_offsets: tuple[_Size, _Size]

    def __post_init__(self) -> None:
        # A dtype's name has its bits: F16, F8_E4M3. A boolean takes a byte.
        bits = int(match[0]) if (match := re.search(r"\d{1,3}", self.dtype)) else 8
        if math.prod(self.shape) * bits != 8 * (self.data_offsets[1] - self.data_offsets[0]):
            raise ValueError("the shape does not match the bytes")


_ENTRIES = TypeAdapter(dict[str, _Entry])


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        return parse_header(header_bytes(file.read), str(path), path.stat().st_size)


def header_bytes(read: Callable[[int], bytes]) -> bytes:
    """The start of a file or a download: all of its header, or else enough to tell what it is."""
    start = read(512)
    return start + read(max(0, 8 + (_table_length(start) or 0) - len(start)))


def parse_header(start: bytes, label: str, size: int | None) -> Header:
    length = _table_length(start)
    if length is None:
        raise UserError(f"{label} {_what_it_is(start)}")
    try:
        stored = dict(json.loads(start[8 : 8 + length]))
        metadata = {str(key): str(value) for key, value in (stored.pop("__metadata__", None) or {}).items()}
        entries = _ENTRIES.validate_python(stored)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{label} is incomplete or damaged: its header cannot be read. Download it again.") from None
    expected = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size is not None and size < expected:
        raise UserError(
            f"{label} is incomplete: the download was cut off at {size:,} of {expected:,} bytes. Download it again."
        )
    return Header(
        {name: entry.shape for name, entry in entries.items()},
        metadata,
        {name: entry.dtype for name, entry in entries.items()},
        {name: 8 + length + entry.data_offsets[0] for name, entry in entries.items()},
        expected,
    )


def fingerprint(path: Path) -> str:
    """A hash that is the same on every machine. Of a large file it reads the start of every tensor."""
    size = path.stat().st_size
    starts = read_header(path).starts.values() if path.suffix == ".safetensors" else range(0, size, size // 1024 + 1)
    if size <= _HASHED_WHOLE:
        return file_digest(path)
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in sorted(starts):
            file.seek(start)
            hashed.update(file.read(4096))
    return hashed.hexdigest()


def _table_length(start: bytes) -> int | None:
    length = int.from_bytes(start[:8], "little")
    return length if start[8:9] == b"{" and length <= _LARGEST_HEADER else None


def _what_it_is(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if len(start) < 9:
        return "is empty or incomplete. Download it again."
    if text.startswith((b"<", b"{")):
        return "is a web page, probably a login page, and not a model. Sign in to the site and download the file again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if start.startswith((b"PK", b"\x80")):
        return "is a pickled checkpoint, which can run code when opened. Use the model's .safetensors version."
    return "is not a safetensors file. Download it again."


def copy_without(source: Path, target: Path, keys: Collection[str]) -> None:
    """Copy a file without some of its metadata. Spaces take their place, so the size stays."""
    shutil.copyfile(source, target)
    with target.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(length))
        if table.get("__metadata__", {}).keys() & set(keys):
            table["__metadata__"] = {key: text for key, text in table["__metadata__"].items() if key not in keys}
            file.seek(8)
            file.write(json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


def sort_metadata(file: Path) -> None:
    """safetensors writes it in a random order, and the same weights should give the same bytes."""
    with file.open("rb+") as stream:
        length = int.from_bytes(stream.read(8), "little")
        table = json.loads(stream.read(length))
        table["__metadata__"] = dict(sorted(table["__metadata__"].items()))
        header = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode().ljust(length)
        if len(header) == length:
            stream.seek(8)
            stream.write(header)
