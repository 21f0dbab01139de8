"""Frozen linear layers whose weight is kept small, and exists in the computing dtype only while it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.worker import meter
from nbtrain.worker.fp16 import products
from nbtrain.worker.fp16.products import Scaled

Reader = Callable[[], Tensor]
NF4_BLOCK = 64
_CHUNK = 2**22  # values that are converted at a time, since the work takes several times their size


class StoredLinear(nn.Linear):
    """Made empty, in the shape of `like`, and then given its weight with `take`."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features, self.dtype = like.out_features, like.in_features, dtype
        self.register_parameter("bias", like.bias)
        self.in_fp16 = False
        """In the mixed mode: it takes and gives fp32, and multiplies in fp16."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.expanded()

    def expanded(self) -> Tensor:
        raise NotImplementedError

    def scaled(self) -> Scaled:
        raise NotImplementedError

    def take(self, read: Reader, device: torch.device) -> None:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.dtype)
        return products.linear(inputs, self) if self.in_fp16 else _Product.apply(inputs, self)


class NarrowLinear(StoredLinear):
    """Keeps a 16-bit weight as it comes, and a wider one in `widest`."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype, widest: torch.dtype) -> None:
        super().__init__(like, dtype)
        self.stored = _frozen(like.weight.to(widest))

    def expanded(self) -> Tensor:
        return self.stored.to(self.dtype)

    def take(self, read: Reader, device: torch.device) -> None:
        weight = read()
        self.stored = _frozen(weight.to(device, weight.dtype if weight.itemsize == 2 else self.stored.dtype))


class ScaledLinear(StoredLinear):
    """For the mixed mode. It keeps its weight in fp16, divided by a power of two."""

    def __init__(self, like: nn.Linear) -> None:
        super().__init__(like, torch.float32)
        self.stored, self.unit, self.in_fp16 = _frozen(like.weight.half()), 1.0, True

    def expanded(self) -> Tensor:
        return self.stored.float().mul_(self.unit)

    def scaled(self) -> Scaled:
        return Scaled(self.stored, self.unit)

    def take(self, read: Reader, device: torch.device) -> None:
        weight, stored = read(), torch.empty_like(self.stored, device=device)
        self.unit = _unit_of(weight, device)
        for rows, place in zip(_in_chunks(weight), _in_chunks(stored), strict=True):
            place.copy_(rows.to(device).float() / self.unit)
        self.stored = _frozen(stored)


class Nf4Linear(StoredLinear):
    """bitsandbytes' NF4, in 4.5 bits a weight. Its own `Linear4bit` cannot be traced, and repacks on some CPUs."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype, in_fp16: bool = False) -> None:
        super().__init__(like, dtype)
        count, self.unit, self.in_fp16 = like.weight.numel(), 1.0, in_fp16
        self.packed = _frozen(like.weight.new_empty(count // 2, 1, dtype=torch.uint8))
        self.scales = _frozen(like.weight.new_empty(count // NF4_BLOCK, dtype=torch.float32))

    def expanded(self) -> Tensor:
        return self._unpacked(self.scales, self.dtype)

    def scaled(self) -> Scaled:
        return Scaled(self._unpacked(self.scales / self.unit, torch.float16), self.unit)

    def take(self, read: Reader, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        packed, scales = (torch.empty_like(empty, device=device) for empty in (self.packed, self.scales))
        weight, places = read(), zip(packed.split(_CHUNK // 2), scales.split(_CHUNK // NF4_BLOCK), strict=True)
        for values, (some_packed, some_scales) in zip(weight.flatten().split(_CHUNK), places, strict=True):
            quantize_4bit(values.to(device).float(), some_scales, some_packed, NF4_BLOCK, quant_type="nf4")
        self.packed, self.scales = _frozen(packed), _frozen(scales)
        self.unit = _unit_of(weight, device) if self.in_fp16 else 1.0

    def _unpacked(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        blocks = torch.Size([len(scales), NF4_BLOCK])
        state = QuantState(scales, blocks, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(self.packed, state).view(self.out_features, self.in_features)


class DiskLinear(StoredLinear):
    """Gets its weight from the host each time, for a text encoder that has no room beside the denoiser."""

    place: Tensor

    def __init__(self, like: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(like, dtype)
        self.register_buffer("place", torch.empty(0, dtype=dtype), persistent=False)  # it moves with the module
        self.read: Reader = self._unfilled

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        # T5 asks for the weight only to learn its dtype.
        return self.place

    def expanded(self) -> Tensor:
        return meter.to_device(self.read(), self.place.device).to(self.dtype)

    def take(self, read: Reader, device: torch.device) -> None:
        self.read = read

    def keep(self, weight: Tensor) -> None:
        self.read = lambda: weight

    def _unfilled(self) -> Tensor:
        with meter.uncounted():
            return torch.empty(self.out_features, self.in_features, dtype=torch.bfloat16)


def keep_in_ram(module: nn.Module, most_bytes: float) -> None:
    """Read as many of the module's disk layers as there is room for once, and not at every use."""
    room = most_bytes - sum(weight.nbytes for weight in module.parameters())
    for layer in module.modules():
        if isinstance(layer, DiskLinear):
            weight = layer.read()
            room -= weight.nbytes
            if room < 0:
                return
            layer.keep(weight)


class _Product(torch.autograd.Function):
    """Autograd would keep the expanded weight for the backward pass. This expands it again."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: StoredLinear) -> Tensor:
        context.layer = layer
        return functional.linear(inputs, layer.expanded(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient @ context.layer.expanded(), None


def _unit_of(weight: Tensor, device: torch.device) -> float:
    """From its longest row or column, since the backward pass multiplies by the transpose."""
    longest_row, columns = torch.zeros((), device=device), torch.zeros(weight.shape[1], device=device)
    for rows in _in_chunks(weight):
        squares = rows.to(device).float().square()
        longest_row, columns = longest_row.maximum(squares.sum(1).max()), columns + squares.sum(0)
    return products.unit_for(longest_row.maximum(columns.max()).sqrt(), products.WEIGHT_LIMIT).item()


def _in_chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, _CHUNK // matrix.shape[1]))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
