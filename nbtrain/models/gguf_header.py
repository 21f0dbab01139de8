"""Parse the header of a GGUF file from its first bytes.

The `gguf` package's own reader takes only a whole file on disk, while a model is checked before it is downloaded.
"""

from __future__ import annotations

import io
import math
import struct
from dataclasses import dataclass, replace
from typing import Any

MAGIC = b"GGUF"
MOST_BYTES = 16 * 2**20
"""A language model's header holds its vocabulary, which takes about 6 MiB."""
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_USUAL_ALIGNMENT = 32


@dataclass(frozen=True)
class GgufTensor:
    """One tensor of a GGUF file. `kind` is a type's name, such as "F16" or "Q4_K"."""

    name: str
    shape: list[int]
    kind: str
    start: int
    size: int


def block_of(kind: str) -> tuple[int, int]:
    """Return the number of values in one block of a GGUF type, and the bytes that it takes."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]]


def parse(start: bytes) -> tuple[dict[str, str], list[GgufTensor]]:
    """Return a file's metadata, without its lists, and its tensors. Raises `ValueError` or `struct.error`."""
    reader = _Reader(start)
    reader.seek(8)  # past the magic and the version
    tensor_count = reader.number("Q")
    metadata = {}
    for _ in range(reader.number("Q")):
        key = reader.text()
        value = reader.value(reader.number("I"))
        if not isinstance(value, list):
            metadata[key] = str(value)
    tensors = [reader.tensor() for _ in range(tensor_count)]

    alignment = int(metadata.get("general.alignment", 0)) or _USUAL_ALIGNMENT
    data_start = math.ceil(reader.tell() / alignment) * alignment
    return metadata, [replace(tensor, start=data_start + tensor.start) for tensor in tensors]


class _Reader(io.BytesIO):
    def number(self, form: str) -> Any:
        return struct.unpack(f"<{form}", self.read(struct.calcsize(form)))[0]

    def text(self) -> str:
        length = self.number("Q")
        if length > MOST_BYTES:
            raise ValueError("a string is longer than the header")
        return self.read(length).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            item_kind = self.number("I")
            return [self.value(item_kind) for _ in range(self.number("Q"))]
        return self.number(_NUMBER_FORMATS[kind])

    def tensor(self) -> GgufTensor:
        from gguf import GGMLQuantizationType

        name = self.text()
        shape = [self.number("Q") for _ in range(self.number("I"))]
        shape.reverse()  # GGUF lists the innermost dimension first
        kind = GGMLQuantizationType(self.number("I")).name
        values, block_bytes = block_of(kind)
        return GgufTensor(name, shape, kind, self.number("Q"), math.prod(shape) // values * block_bytes)
