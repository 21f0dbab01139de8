"""Define frozen linear layers that keep their weight in a compact form, and expand it only while it is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.worker import int8, meter
from nbtrain.worker.families.packed import CHUNK, EightBit, FourBit, Packed, Weight, plain
from nbtrain.worker.fp16 import products
from nbtrain.worker.fp16.products import Scaled

Reader = Callable[[], Weight]
NF4_BLOCK = 64


class StoredLinear(nn.Linear):
    """The base class of these layers. One is made empty, in the shape of `like`, and gets its weight later."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features = like.out_features
        self.in_features = like.in_features
        self.dtype = dtype
        self.register_parameter("bias", like.bias)
        self.in_fp16 = False
        """True in the mixed mode, where the layer takes and returns fp32 but multiplies in fp16."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Return the expanded weight, for code that expects an `nn.Linear`."""
        return self.expanded()

    def expanded(self) -> Tensor:
        """Return the weight in the dtype that the layer computes in."""
        raise NotImplementedError

    def factor(self) -> Tensor:
        """Return the matrix that `rotated` inputs are multiplied by. For most layers that is the weight."""
        return self.expanded()

    def rotated(self, rows: Tensor) -> Tensor:
        """Return inputs as `factor` and `scaled` expect them, or turn their gradient back."""
        return rows

    def scaled(self) -> Scaled:
        """Return `factor` in fp16 with its scale, for the mixed mode."""
        raise NotImplementedError

    def int8_factor(self, rows: int) -> tuple[Tensor, Tensor] | None:
        """Return `factor` as int8 values and their scales, if a product with this many rows is to be in int8."""
        return None

    def load_weight(self, read: Reader, device: torch.device) -> None:
        """Store the weight that `read` returns, in this layer's form."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the layer, without keeping the expanded weight for the backward pass."""
        inputs = inputs.to(self.dtype)
        if self.in_fp16:
            return products.linear(inputs, self)
        return _Product.apply(inputs, self)


class NarrowLinear(StoredLinear):
    """A layer that stores its weight in fewer bits than it computes in."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype, widest: torch.dtype) -> None:
        super().__init__(like, dtype)
        self.stored = _frozen(like.weight.to(widest))

    def expanded(self) -> Tensor:
        """Return the weight, cast to the compute dtype."""
        return self.stored.to(self.dtype)

    def load_weight(self, read: Reader, device: torch.device) -> None:
        """Store a 16-bit weight as it is, and a wider one in the dtype `widest`."""
        weight = plain(read(), self.stored.dtype, device)
        dtype = weight.dtype if weight.itemsize == 2 else self.stored.dtype
        self.stored = _frozen(weight.to(device, dtype))


class ScaledLinear(StoredLinear):
    """A layer for the mixed mode, which stores its weight in fp16, divided by a power of two."""

    def __init__(self, like: nn.Linear) -> None:
        super().__init__(like, torch.float32)
        self.stored = _frozen(like.weight.half())
        self.scale = 1.0
        self.in_fp16 = True

    def expanded(self) -> Tensor:
        """Return the weight in fp32, multiplied by its scale."""
        return self.stored.float().mul_(self.scale)

    def scaled(self) -> Scaled:
        """Return the stored weight and its scale."""
        return Scaled(self.stored, self.scale)

    def load_weight(self, read: Reader, device: torch.device) -> None:
        """Choose the scale, and convert the weight a few rows at a time."""
        weight = plain(read(), torch.float32, device)
        stored = torch.empty_like(self.stored, device=device)
        self.scale = _weight_scale(weight, device)
        for rows, place in zip(_in_chunks(weight), _in_chunks(stored), strict=True):
            place.copy_(rows.to(device).float() / self.scale)
        self.stored = _frozen(stored)


# Why not bitsandbytes' `Linear4bit`: it cannot run on fake tensors, which the planner's memory figures come from, and
# it repacks its weight on some CPUs. Measured with this layer, klein's denoiser takes 2.29 GiB in place of 7.22, and
# loading it peaks at 3.14 GiB of RAM (docs/measurements.md).
class Nf4Linear(StoredLinear):
    """A layer that stores its weight as NF4, in 4.5 bits a value, with bitsandbytes' kernels."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype, in_fp16: bool = False) -> None:
        super().__init__(like, dtype)
        count = like.weight.numel()
        self.scale = 1.0
        self.in_fp16 = in_fp16
        self.packed = _frozen(like.weight.new_empty(count // 2, 1, dtype=torch.uint8))
        self.block_scales = _frozen(like.weight.new_empty(count // NF4_BLOCK, dtype=torch.float32))
        self.true_lengths: Tensor | None = None
        """On the host: the length of each row before it was quantised. A DoRA's magnitudes are counted in these."""

    def expanded(self) -> Tensor:
        """Dequantise the weight into the compute dtype."""
        return self._unpacked(self.block_scales, self.dtype)

    def scaled(self) -> Scaled:
        """Dequantise the weight into fp16, divided by its scale."""
        return Scaled(self._unpacked(self.block_scales / self.scale, torch.float16), self.scale)

    def load_weight(self, read: Reader, device: torch.device) -> None:
        """Quantise the weight a chunk at a time, unless its file has it in this very form."""
        from bitsandbytes.functional import quantize_4bit

        weight = read()
        if isinstance(weight, FourBit) and weight.is_nf4 and weight.scales.numel() == len(self.block_scales):
            self.packed = _frozen(weight.codes.reshape(-1, 1).to(device))
            self.block_scales = _frozen(weight.scales.flatten().to(device))
            if self.in_fp16:
                self.scale = _weight_scale(weight.decoded(torch.bfloat16, device), device)
            return

        weight = plain(weight, torch.float32, device)
        packed, scales = (torch.empty_like(empty, device=device) for empty in (self.packed, self.block_scales))
        places = zip(packed.split(CHUNK // 2), scales.split(CHUNK // NF4_BLOCK), strict=True)
        for values, (some_packed, some_scales) in zip(weight.flatten().split(CHUNK), places, strict=True):
            quantize_4bit(values.to(device).float(), some_scales, some_packed, NF4_BLOCK, quant_type="nf4")
        self.packed = _frozen(packed)
        self.block_scales = _frozen(scales)
        self.true_lengths = torch.cat([rows.to(device).float().norm(dim=1) for rows in _in_chunks(weight)]).cpu()
        if self.in_fp16:
            self.scale = _weight_scale(weight, device)

    def _unpacked(self, scales: Tensor, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        blocks = torch.Size([len(scales), NF4_BLOCK])
        state = QuantState(scales, blocks, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(self.packed, state).view(self.out_features, self.in_features)


class PackedLinear(StoredLinear):
    """A layer that keeps its weight just as a quantised file has it."""

    def __init__(self, like: nn.Linear, dtype: torch.dtype, in_fp16: bool, weight: Packed) -> None:
        super().__init__(like, dtype)
        self.in_fp16 = in_fp16
        self.scale = 1.0
        self.in_int8 = False
        """Set only where `fits_int8`, and only after a trial."""
        # As parameters, its tensors move with the model.
        for name, tensor in weight.tensors.items():
            self.register_parameter(name, _frozen(tensor))
        self._form = weight.map(lambda tensor: torch.empty(0, device="meta"))

    @classmethod
    def stand_in(cls, like: nn.Linear, dtype: torch.dtype, in_fp16: bool) -> PackedLinear:
        """Return an empty layer of 8 bits a weight, for a trace, which reads no file."""
        values = like.weight.new_empty(like.weight.shape, dtype=torch.int8)
        scales = like.weight.new_empty(like.out_features, 1, dtype=torch.float32)
        return cls(like, dtype, in_fp16, EightBit(values, scales))

    @property
    def packed(self) -> Packed:
        """Return the quantised weight."""
        return replace(self._form, **{name: getattr(self, name) for name in self._form.tensors})

    @property
    def fits_int8(self) -> bool:
        """Return whether the weight is int8, and has a shape that `torch._int_mm` takes."""
        packed = self.packed
        if not isinstance(packed, EightBit) or packed.values.dtype != torch.int8:
            return False
        return all(side % int8.COLUMN_MULTIPLE == 0 for side in packed.shape)

    def int8_factor(self, rows: int) -> tuple[Tensor, Tensor] | None:
        """Return the file's values and scales, if `in_int8` is set and the rows are enough."""
        if not self.in_int8 or rows < int8.ROW_MULTIPLE:
            return None
        tensors = self.packed.tensors
        return tensors["values"], tensors["scales"]

    def choose_scale(self, device: torch.device) -> None:
        """Find the power of two that keeps the mixed mode's products in range, before and after any rotation."""
        packed = self.packed
        forms = (packed.factor, packed.decoded)
        self.scale = max(_weight_scale(form(torch.bfloat16), device) for form in forms)

    def expanded(self) -> Tensor:
        """Decode the weight into the compute dtype."""
        return self.packed.decoded(self.dtype)

    def factor(self) -> Tensor:
        """Decode the weight, but for any rotation."""
        return self.packed.factor(self.dtype)

    def rotated(self, rows: Tensor) -> Tensor:
        """Rotate inputs as the weight's columns are rotated."""
        return self.packed.rotated(rows)

    def scaled(self) -> Scaled:
        """Decode the weight into fp16, divided by its scale."""
        return Scaled(self.packed.factor(torch.float16, self.scale), self.scale)


class DiskLinear(StoredLinear):
    """A layer that fetches its weight from the host at every use, for a text encoder with no room on the device."""

    place: Tensor

    def __init__(self, like: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(like, dtype)
        self.register_buffer("place", torch.empty(0, dtype=dtype), persistent=False)  # it moves with the module
        self.read: Reader = self._unfilled

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Return an empty tensor of the right dtype, which is all that T5 wants to know of the weight."""
        return self.place

    def expanded(self) -> Tensor:
        """Read the weight, and copy it to the device."""
        weight = self.read()
        if isinstance(weight, Packed):
            return weight.map(lambda tensor: meter.to_device(tensor, self.place.device)).decoded(self.dtype)
        return meter.to_device(weight, self.place.device).to(self.dtype)

    def load_weight(self, read: Reader, device: torch.device) -> None:
        """Remember how to read the weight, without reading it yet."""
        self.read = read

    def keep(self, weight: Weight) -> None:
        """Keep the weight in RAM, so that it is not read from disk again."""
        self.read = lambda: weight

    def _unfilled(self) -> Tensor:
        with meter.uncounted():
            return torch.empty(self.out_features, self.in_features, dtype=torch.bfloat16)


def keep_in_ram(module: nn.Module, max_bytes: float) -> None:
    """Keep the weights of a module's `DiskLinear` layers in RAM, until the module takes `max_bytes`."""
    room = max_bytes - sum(weight.nbytes for weight in module.parameters())
    for layer in module.modules():
        if isinstance(layer, DiskLinear):
            weight = layer.read()
            room -= weight.nbytes
            if room < 0:
                return
            layer.keep(weight)


class _Product(torch.autograd.Function):
    """A linear layer that expands its weight again in the backward pass, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: StoredLinear) -> Tensor:
        ctx.layer = layer
        rows = layer.rotated(inputs)
        factor = layer.int8_factor(rows.shape[:-1].numel())
        if factor is None:
            return functional.linear(rows, layer.factor(), layer.bias)
        output = int8.product(rows.reshape(-1, layer.in_features), *factor)
        if layer.bias is not None:
            output += layer.bias
        return output.unflatten(0, rows.shape[:-1]).to(rows.dtype, copy=True)  # a LoRA cannot add to a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        layer = ctx.layer
        factor = layer.int8_factor(gradient.shape[:-1].numel())
        if factor is None:
            return layer.rotated(gradient @ layer.factor()), None
        rows = int8.input_gradient(gradient.reshape(-1, layer.out_features), *factor)
        return layer.rotated(rows.to(gradient.dtype)).unflatten(0, gradient.shape[:-1]), None


def _weight_scale(weight: Tensor, device: torch.device) -> float:
    """Return a weight's scale, from its longest row or column, since the backward pass uses the transpose."""
    longest_row = torch.zeros((), device=device)
    columns = torch.zeros(weight.shape[1], device=device)
    for rows in _in_chunks(weight):
        squares = rows.to(device).float().square()
        longest_row = longest_row.maximum(squares.sum(1).max())
        columns = columns + squares.sum(0)
    return products.scale_for(longest_row.maximum(columns.max()).sqrt(), products.WEIGHT_LIMIT).item()


def _in_chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, CHUNK // matrix.shape[1]))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
