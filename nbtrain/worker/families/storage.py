"""Frozen linear layers whose weight is kept small, and exists in the computing dtype only while it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.worker import meter

Reader = Callable[[], Tensor]
NF4_BLOCK = 64
_NF4_CHUNK = 2**22  # values that are quantised at a time, since the work takes several times their size


class StoredLinear(nn.Linear):
    """Made empty, in the shape of `like`, and then given its weight with `take`."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features, self.dtype = like.out_features, like.in_features, dtype
        self.register_parameter("bias", like.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.expanded()

    def expanded(self) -> Tensor:
        raise NotImplementedError

    def take(self, read: Reader, device: torch.device) -> None:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs.to(self.dtype), self)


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


class Nf4Linear(StoredLinear):
    """bitsandbytes' NF4, in 4.5 bits a weight. Its own `Linear4bit` cannot be traced, and repacks on some CPUs."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(like, dtype)
        count = like.weight.numel()
        self.packed = _frozen(like.weight.new_empty(count // 2, 1, dtype=torch.uint8))
        self.scales = _frozen(like.weight.new_empty(count // NF4_BLOCK, dtype=torch.float32))

    def expanded(self) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        blocks = torch.Size([len(self.scales), NF4_BLOCK])
        state = QuantState(self.scales, blocks, blocksize=NF4_BLOCK, quant_type="nf4", dtype=self.dtype)
        return dequantize_4bit(self.packed, state).view(self.out_features, self.in_features)

    def take(self, read: Reader, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        packed, scales = (torch.empty_like(empty, device=device) for empty in (self.packed, self.scales))
        places = zip(packed.split(_NF4_CHUNK // 2), scales.split(_NF4_CHUNK // NF4_BLOCK), strict=True)
        for values, (some_packed, some_scales) in zip(read().flatten().split(_NF4_CHUNK), places, strict=True):
            quantize_4bit(values.to(device).float(), some_scales, some_packed, NF4_BLOCK, quant_type="nf4")
        self.packed, self.scales = _frozen(packed), _frozen(scales)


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


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
