"""Products of fp32 tensors that are computed in fp16, and cannot overflow.

No number in a product exceeds the length of a row times that of a column. So both sides are divided by powers of two
that bring those lengths under a limit, which rounds nothing, and the result is multiplied back in fp32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

# Together, half of fp16's range. The other half is for NF4's rounding.
ROW_LIMIT, WEIGHT_LIMIT = 2.0**8, 2.0**7
_EXPONENT_BITS = 0x7F800000
_LEAST_SIZE = 2.0**-60


@dataclass(frozen=True)
class Scaled:
    """A matrix in fp16, which stands for `values * unit`. It has one unit, or one for each row."""

    values: Tensor
    unit: Tensor | float

    def transposed(self) -> Scaled:
        return Scaled(self.values.T, self.unit)


class Layer(Protocol):
    bias: Any

    def scaled(self) -> Scaled: ...


def unit_for(size: Tensor, limit: float) -> Tensor:
    """The power of two that, as a divisor, brings `size` to between half of `limit` and `limit`."""
    return (size.clamp(min=_LEAST_SIZE).view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * (2 / limit)


def in_units(tensor: Tensor, unit: Tensor | float) -> Tensor:
    """Straight into fp16, with no fp32 copy on the way."""
    return torch.div(tensor, unit, out=torch.empty_like(tensor, dtype=torch.float16))


def linear(inputs: Tensor, layer: Layer, down: Tensor | None = None, up: Tensor | None = None) -> Tensor:
    """A frozen layer's output, plus an adapter's if its matrices are given."""
    return _Linear.apply(inputs.flatten(0, -2), layer, down, up).unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    """Each token's gradient gets a unit of its own too, so this needs no loss scale."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Layer, down: Tensor | None, up: Tensor | None) -> Tensor:
        context.layer, rows = layer, _by_rows(inputs)
        output = _product(rows, layer.scaled().transposed(), layer.bias)
        if down is not None and up is not None:
            hidden = _product(rows, _whole(down.T))
            output.addcmul_(*_factors(_by_rows(hidden), _whole(up.T)))
            context.save_for_backward(rows.values, rows.unit, hidden, down, up)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        saved, of_output = context.saved_tensors, _by_rows(gradient)
        of_inputs = _product(of_output, context.layer.scaled()) if context.needs_input_grad[0] else None
        if not saved:
            return of_inputs, None, None, None
        values, unit, hidden, down, up = saved
        of_hidden = _product(of_output, _whole(up))
        if of_inputs is not None:
            of_inputs.addcmul_(*_factors(_by_rows(of_hidden), _whole(down)))
        return of_inputs, None, _over_tokens(of_hidden, Scaled(values, unit)), _over_tokens(hidden, of_output).T


def _by_rows(matrix: Tensor, limit: float = ROW_LIMIT) -> Scaled:
    unit = unit_for(vector_norm(matrix, dim=1, keepdim=True), limit)
    return Scaled(in_units(matrix, unit), unit)


def _whole(matrix: Tensor) -> Scaled:
    unit = unit_for(vector_norm(matrix), WEIGHT_LIMIT)
    return Scaled(in_units(matrix, unit), unit)


def _factors(rows: Scaled, matrix: Scaled) -> tuple[Tensor, Any]:
    return rows.values @ matrix.values, rows.unit * matrix.unit


def _product(rows: Scaled, matrix: Scaled, bias: Tensor | None = None) -> Tensor:
    factors = _factors(rows, matrix)
    return torch.mul(*factors) if bias is None else torch.addcmul(bias, *factors)


def _over_tokens(narrow: Tensor, rows: Scaled) -> Tensor:
    """`narrow.T @ rows`. A column of `rows` can be longer than a row by the root of their number."""
    limit = WEIGHT_LIMIT / 2 ** math.ceil(math.log2(len(narrow)) / 2)
    return _product(_by_rows((narrow * rows.unit).T, limit), Scaled(rows.values, 1.0))
