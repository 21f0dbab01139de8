"""A safetensors file's table of contents, read and checked without loading a tensor."""

from __future__ import annotations

import hashlib
import json
import math
import re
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
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(512)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or length > _LARGEST_HEADER:
            raise UserError(f"{path} {_what_it_is(start)}")
        file.seek(8)
        table = file.read(length)
    try:
        stored = dict(json.loads(table))
        metadata = {str(key): str(value) for key, value in (stored.pop("__metadata__", None) or {}).items()}
        entries = _ENTRIES.validate_python(stored)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{path} is incomplete or damaged: its header cannot be read. Download it again.") from None
    expected = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < expected:
        raise UserError(
            f"{path} is incomplete: the download was cut off at {size:,} of {expected:,} bytes. Download it again."
        )
    return Header(
        {name: entry.shape for name, entry in entries.items()},
        metadata,
        {name: entry.dtype for name, entry in entries.items()},
        {name: 8 + length + entry.data_offsets[0] for name, entry in entries.items()},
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
