"""Compute matrix products of fp32 tensors in fp16, without overflow.

No entry of a product exceeds the norm of a row times the norm of a column. So both factors are divided by powers of two
that bring those norms under a limit, which rounds nothing, and the result is multiplied back in fp32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

from nbtrain.worker import int8

# Together, half of fp16's range. The other half is for NF4's rounding.
ROW_LIMIT = 2.0**8
WEIGHT_LIMIT = 2.0**7
_EXPONENT_BITS = 0x7F800000
_MIN_SIZE = 2.0**-60


@dataclass(frozen=True)
class Scaled:
    """An fp16 matrix and its scale, whose product is the real matrix. The scale is one number, or one a row."""

    values: Tensor
    scale: Tensor | float

    def transposed(self) -> Scaled:
        """Return the transpose of a matrix that has a single scale."""
        return Scaled(self.values.T, self.scale)


class Layer(Protocol):
    """A frozen linear layer that can provide its weight in scaled fp16."""

    bias: Any

    def scaled(self) -> Scaled:
        """Return the weight in fp16, with its scale."""

    def int8_factor(self, rows: int) -> tuple[Tensor, Tensor] | None:
        """Return the weight as int8 values and their scales, if a product with this many rows is to be in int8."""

    def rotated(self, rows: Tensor) -> Tensor:
        """Return inputs as that weight expects them, or turn their gradient back. It keeps each row's norm."""


def scale_for(size: Tensor, limit: float) -> Tensor:
    """Return the power of two that, as a divisor, brings `size` to between half of `limit` and `limit`."""
    return (size.clamp(min=_MIN_SIZE).view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * (2 / limit)


def to_scaled_fp16(tensor: Tensor, scale: Tensor | float) -> Tensor:
    """Divide a tensor by a scale straight into fp16, without an fp32 copy on the way."""
    return torch.div(tensor, scale, out=torch.empty_like(tensor, dtype=torch.float16))


def linear(inputs: Tensor, layer: Layer, down: Tensor | None = None, up: Tensor | None = None) -> Tensor:
    """Return a frozen layer's output, plus a LoRA's if its matrices are given."""
    return _Linear.apply(inputs.flatten(0, -2), layer, down, up).unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    """A linear layer and a LoRA in scaled fp16. Each token's gradient has its own scale, so no loss scale is needed."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Layer, down: Tensor | None, up: Tensor | None) -> Tensor:
        ctx.layer = layer
        rows = _scaled_by_rows(inputs)
        output = _frozen_output(Scaled(layer.rotated(rows.values), rows.scale), layer)
        if down is not None and up is not None:
            hidden = _product(rows, _scaled_whole(down.T))
            output.addcmul_(*_factors(_scaled_by_rows(hidden), _scaled_whole(up.T)))
            ctx.save_for_backward(rows.values, rows.scale, hidden, down, up)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors
        grad_output = _scaled_by_rows(gradient)
        grad_inputs = None
        if ctx.needs_input_grad[0]:
            grad_inputs = _input_gradient(grad_output, ctx.layer)
        if not saved:
            return grad_inputs, None, None, None
        values, scale, hidden, down, up = saved
        grad_hidden = _product(grad_output, _scaled_whole(up))
        if grad_inputs is not None:
            grad_inputs.addcmul_(*_factors(_scaled_by_rows(grad_hidden), _scaled_whole(down)))
        return (
            grad_inputs,
            None,
            _sum_over_tokens(grad_hidden, Scaled(values, scale)),
            _sum_over_tokens(hidden, grad_output).T,
        )


def _frozen_output(rows: Scaled, layer: Layer) -> Tensor:
    factor = layer.int8_factor(len(rows.values))
    if factor is None:
        return _product(rows, layer.scaled().transposed(), layer.bias)
    output = int8.product(rows.values, *factor).mul_(rows.scale)
    if layer.bias is not None:
        output += layer.bias
    return output


def _input_gradient(grad_output: Scaled, layer: Layer) -> Tensor:
    factor = layer.int8_factor(len(grad_output.values))
    if factor is None:
        values, scale = _factors(grad_output, layer.scaled())
        return layer.rotated(values) * scale
    rows = _scaled_by_rows(int8.input_gradient(grad_output.values, *factor))  # so that it is rotated in fp16
    return layer.rotated(rows.values) * (rows.scale * grad_output.scale)


def _scaled_by_rows(matrix: Tensor, limit: float = ROW_LIMIT) -> Scaled:
    scale = scale_for(vector_norm(matrix, dim=1, keepdim=True), limit)
    return Scaled(to_scaled_fp16(matrix, scale), scale)


def _scaled_whole(matrix: Tensor) -> Scaled:
    scale = scale_for(vector_norm(matrix), WEIGHT_LIMIT)
    return Scaled(to_scaled_fp16(matrix, scale), scale)


def _factors(rows: Scaled, matrix: Scaled) -> tuple[Tensor, Any]:
    return rows.values @ matrix.values, rows.scale * matrix.scale


def _product(rows: Scaled, matrix: Scaled, bias: Tensor | None = None) -> Tensor:
    factors = _factors(rows, matrix)
    if bias is None:
        return torch.mul(*factors)
    return torch.addcmul(bias, *factors)


def _sum_over_tokens(narrow: Tensor, rows: Scaled) -> Tensor:
    """Return `narrow.T @ rows`. The limit is lower, since a column's norm grows with the root of the token count."""
    limit = WEIGHT_LIMIT / 2 ** math.ceil(math.log2(len(narrow)) / 2)
    return _product(_scaled_by_rows((narrow * rows.scale).T, limit), Scaled(rows.values, 1.0))
