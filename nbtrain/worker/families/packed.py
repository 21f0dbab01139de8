"""Hold a matrix as a quantised file keeps it, and decode it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

CHUNK = 2**22
"""The values that are converted at a time, since the work takes several times their size."""


@dataclass(frozen=True)
class Packed(ABC):
    """A quantised matrix."""

    by_row: ClassVar[tuple[str, ...]]
    """The fields that have one row for each of the matrix's."""

    @property
    @abstractmethod
    def columns(self) -> int:
        """Return the number of values in a row."""

    @abstractmethod
    def _decoded(self) -> Tensor:
        """Return the matrix in fp32, all at once."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that make it up, by their fields' names."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @property
    def shape(self) -> torch.Size:
        """Return the shape of the decoded matrix."""
        return torch.Size([len(self.tensors[self.by_row[0]]), self.columns])

    @property
    def nbytes(self) -> int:
        """Return the bytes that it takes."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `change` applied to each tensor, as to move them."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changed)

    def rows(self, which: slice | Tensor) -> Self:
        """Return some of the rows, still quantised."""
        chosen: dict[str, Any] = {name: self.tensors[name][which] for name in self.by_row}
        return replace(self, **chosen)

    def decoded(self, dtype: torch.dtype, device: torch.device | None = None, divisor: float = 1.0) -> Tensor:
        """Return the plain matrix over `divisor`, worked out a few rows at a time."""
        result = torch.empty(self.shape, dtype=dtype, device=device or self.tensors[self.by_row[0]].device)
        step = max(1, CHUNK // self.columns)
        for start in range(0, len(result), step):
            some = self.rows(slice(start, start + step)).map(lambda tensor: tensor.to(result.device))
            torch.div(some._decoded(), divisor, out=result[start : start + step])
        return result

    def factor(self, dtype: torch.dtype, divisor: float = 1.0) -> Tensor:
        """Return the matrix that inputs are multiplied by, once they are `rotated`."""
        return self.decoded(dtype, divisor=divisor)

    def rotated(self, rows: Tensor) -> Tensor:
        """Return rows of inputs as `factor` expects them. Doing it twice gives the rows back."""
        return rows


@dataclass(frozen=True)
class EightBit(Packed):
    """Values in int8 or fp8, with a scale for each row. ConvRot also rotates each group of columns."""

    by_row = ("values", "scales")
    values: Tensor
    scales: Tensor
    signs: Tensor | None = None
    """ConvRot's Hadamard matrix, of ones and minus ones."""

    @property
    def columns(self) -> int:
        """Return the number of values in a row."""
        return self.values.shape[1]

    def factor(self, dtype: torch.dtype, divisor: float = 1.0) -> Tensor:
        """Return the scaled values, still rotated. Rotating the inputs in their place is far less work."""
        return self.values.to(dtype).mul_(self.scales / divisor)

    def rotated(self, rows: Tensor) -> Tensor:
        """Return the rows with each group of their columns multiplied by the Hadamard matrix."""
        if self.signs is None:
            return rows
        size = len(self.signs)
        rotation = self.signs.to(rows.dtype) / math.sqrt(size)
        return (rows.reshape(-1, size) @ rotation).view(rows.shape)

    def _decoded(self) -> Tensor:
        return self.rotated(self.factor(torch.float32))


@dataclass(frozen=True)
class FourBit(Packed):
    """Indices into a table of 16 values, two to a byte, with a scale for each block. NF4 and NVFP4 are of this form."""

    by_row = ("codes", "scales")
    codes: Tensor
    scales: Tensor
    table: Tensor
    is_nf4: bool

    @property
    def columns(self) -> int:
        """Return the number of values in a row."""
        return 2 * self.codes.shape[1]

    def _decoded(self) -> Tensor:
        indices = torch.stack([self.codes >> 4, self.codes & 15], dim=-1)
        blocks = self.table[indices.int()].view(*self.scales.shape, -1)
        return (blocks * self.scales[..., None]).flatten(1)


@dataclass(frozen=True)
class GgufBlocks(Packed):
    """The bytes of each row, in one of GGUF's block formats."""

    by_row = ("blocks",)
    blocks: Tensor
    kind: str
    values_in_a_row: int

    @property
    def columns(self) -> int:
        """Return the number of values in a row."""
        return self.values_in_a_row

    def _decoded(self) -> Tensor:
        from diffusers.quantizers.gguf.utils import dequantize_functions
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        kind = GGMLQuantizationType[self.kind]
        values, block_bytes = GGML_QUANT_SIZES[kind]
        decode = dequantize_functions[kind]
        return decode(self.blocks.reshape(-1, block_bytes), values, block_bytes, torch.float32).reshape(self.shape)


Weight = Tensor | Packed


def plain(weight: Weight, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a weight as a tensor. A quantised one is decoded into `dtype`, and any other is returned as it is."""
    if isinstance(weight, Packed):
        return weight.decoded(dtype, device)
    return weight


def hadamard_signs(size: int) -> Tensor:
    """Return the signs of ConvRot's rotation, for a `size` that is a power of 4. It is not Sylvester's matrix."""
    smallest = 1 - 2 * torch.eye(4, dtype=torch.int8).fliplr().contiguous()
    signs = smallest
    while len(signs) < size:
        signs = torch.kron(signs, smallest)
    return signs
