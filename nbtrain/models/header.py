"""Read, check and edit the header of a safetensors file, without loading a tensor. A GGUF file's is read too.

A safetensors file is 8 bytes that give the header's length, the header as JSON, and then the tensors' bytes.

The header is parsed here because `safetensors.safe_open` does not give the tensors' offsets, which `fingerprint` and
the readers of single tensors need. It also takes only a whole file on disk, while a link is described from the first
bytes of its download.
"""

from __future__ import annotations

import codecs
import hashlib
import json
import math
import re
import shutil
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from nbtrain.core.errors import UserError
from nbtrain.core.files import file_digest
from nbtrain.models import gguf_header

SUFFIXES = (".safetensors", ".gguf")
_MAX_HEADER_BYTES = 100 * 2**20
_MAX_FULLY_HASHED_BYTES = 64 * 2**20
# The bits in a dtype's name: 16 in "F16", and 8 in "F8_E4M3".
_DTYPE_BITS = re.compile(r"\d{1,3}")
_Size = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


@dataclass(frozen=True)
class Header:
    """The contents of a safetensors header. Shapes, dtypes and starts are keyed by tensor name."""

    shapes: dict[str, list[int]]
    metadata: dict[str, str]
    dtypes: dict[str, str] = field(default_factory=dict)
    starts: dict[str, int] = field(default_factory=dict)
    """The offset of each tensor from the start of the file."""
    size: int = 0
    """The bytes that the whole file should have."""


@dataclass
class _TensorEntry:
    dtype: str
    shape: Annotated[list[_Size], Field(max_length=64)]
    data_offsets: tuple[_Size, _Size]

    def __post_init__(self) -> None:
        match = _DTYPE_BITS.search(self.dtype)
        bits = int(match[0]) if match else 8  # BOOL takes a byte
        start, end = self.data_offsets
        if math.prod(self.shape) * bits != 8 * (end - start):
            raise ValueError("the shape does not match the bytes")


_ENTRIES = TypeAdapter(dict[str, _TensorEntry])


def read_header(path: Path) -> Header:
    """Return a file's header. Raise `UserError` if the file is not a complete safetensors file."""
    with path.open("rb") as file:
        return parse_header(header_bytes(file.read), str(path), path.stat().st_size)


def header_bytes(read: Callable[[int], bytes]) -> bytes:
    """Read the start of a file or a download: its whole header, or else enough to tell what it is."""
    start = read(512)
    if start.startswith(gguf_header.MAGIC):
        return start + read(gguf_header.MOST_BYTES)
    header_end = 8 + (_header_length(start) or 0)
    return start + read(max(0, header_end - len(start)))


def parse_header(start: bytes, label: str, size: int | None) -> Header:
    """Parse and check the result of `header_bytes`.

    `label` names the file in errors. `size` is the length of the whole file, if that is known.
    """
    if start.startswith(gguf_header.MAGIC):
        header = _parse_gguf(start, label)
    else:
        header = _parse_safetensors(start, label)
    if size is not None and size < header.size:
        raise UserError(
            f"{label} is incomplete: the download was cut off at {size:,} of {header.size:,} bytes. Download it again.",
            code="file_is_cut_off",
        )
    return header


def joined(headers: list[Header]) -> Header:
    """Return the shapes, dtypes and size of a model that is sharded over several files."""
    shapes: dict[str, list[int]] = {}
    dtypes: dict[str, str] = {}
    for header in headers:
        shapes |= header.shapes
        dtypes |= header.dtypes
    return Header(shapes, headers[0].metadata, dtypes, size=sum(header.size for header in headers))


def _damaged(label: str) -> UserError:
    return UserError(
        f"{label} is incomplete or damaged: its header cannot be read. Download it again.", code="damaged_header"
    )


def _parse_gguf(start: bytes, label: str) -> Header:
    try:
        metadata, tensors = gguf_header.parse(start)
    except (ValueError, KeyError, struct.error, RecursionError):
        raise _damaged(label) from None
    return Header(
        shapes={tensor.name: tensor.shape for tensor in tensors},
        metadata=metadata,
        dtypes={tensor.name: tensor.kind for tensor in tensors},
        starts={tensor.name: tensor.start for tensor in tensors},
        size=max((tensor.start + tensor.size for tensor in tensors), default=0),
    )


def _parse_safetensors(start: bytes, label: str) -> Header:
    length = _header_length(start)
    if length is None:
        code, reason = _why_not_safetensors(start)
        raise UserError(f"{label} {reason}", code=code)
    try:
        stored = dict(json.loads(start[8 : 8 + length]))
        stored_metadata = stored.pop("__metadata__", None) or {}
        metadata = {str(key): str(value) for key, value in stored_metadata.items()}
        entries = _ENTRIES.validate_python(stored)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _damaged(label) from None

    data_start = 8 + length
    expected = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    return Header(
        shapes={name: entry.shape for name, entry in entries.items()},
        metadata=metadata,
        dtypes={name: entry.dtype for name, entry in entries.items()},
        starts={name: data_start + entry.data_offsets[0] for name, entry in entries.items()},
        size=expected,
    )


def fingerprint(path: Path) -> str:
    """Return a hash of a file's content that is the same on every machine, and quick for a large file.

    Of a large file, only the start of each tensor is read, or evenly spaced blocks if it is not a safetensors file.
    """
    size = path.stat().st_size
    if path.suffix in SUFFIXES:
        # Also for a small file, since reading the header checks that the file is complete.
        starts = sorted(read_header(path).starts.values())
    else:
        starts = list(range(0, size, size // 1024 + 1))
    if size <= _MAX_FULLY_HASHED_BYTES:
        return file_digest(path)
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in starts:
            file.seek(start)
            hashed.update(file.read(4096))
    return hashed.hexdigest()


def _header_length(start: bytes) -> int | None:
    """Return the length of the JSON header, or None if these are not the first bytes of a safetensors file."""
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > _MAX_HEADER_BYTES:
        return None
    return length


def _why_not_safetensors(start: bytes) -> tuple[str, str]:
    """Return a code, and the words that follow the file's name."""
    text = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if len(start) < 9:
        return "empty_file", "is empty or incomplete. Download it again."
    if text.startswith((b"<", b"{")):
        reason = (
            "is a web page, probably a login page, and not a model. Sign in to the site and download the file again."
        )
        return "web_page", reason
    if text.startswith(b"version https://git-lfs"):
        return "lfs_pointer", "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself."
    if start.startswith((b"PK", b"\x80")):
        return (
            "pickled_file",
            "is a pickled checkpoint, which can run code when opened. Use the model's .safetensors version.",
        )
    return "not_safetensors", "is not a safetensors file. Download it again."


def copy_without(source: Path, target: Path, keys: Collection[str]) -> None:
    """Copy a file without some keys of its metadata. The header is padded with spaces, so no tensor moves."""
    shutil.copyfile(source, target)
    with target.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        table = json.loads(file.read(length))
        if table.get("__metadata__", {}).keys() & set(keys):
            table["__metadata__"] = {key: text for key, text in table["__metadata__"].items() if key not in keys}
            file.seek(8)
            file.write(json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


def copy_with_metadata(source: Path, target: Path, metadata: dict[str, str]) -> None:
    """Copy a file with other metadata. Its tensors' bytes stay as they are."""
    with source.open("rb") as old, target.open("wb") as new:
        table = json.loads(old.read(int.from_bytes(old.read(8), "little")))
        table["__metadata__"] = dict(sorted(metadata.items()))
        header = json.dumps(table, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)  # so that the tensors are aligned
        new.write(len(header).to_bytes(8, "little") + header)
        shutil.copyfileobj(old, new)


def sort_metadata(file: Path) -> None:
    """Sort a file's metadata by key, in place.

    safetensors writes it in a random order, and the same weights should give the same bytes.
    """
    with file.open("rb+") as stream:
        length = int.from_bytes(stream.read(8), "little")
        table = json.loads(stream.read(length))
        table["__metadata__"] = dict(sorted(table["__metadata__"].items()))
        header = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode().ljust(length)
        if len(header) == length:
            stream.seek(8)
            stream.write(header)
