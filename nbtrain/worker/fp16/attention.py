"""Attention over fp32 tensors that is computed in fp16, with a power of two for each head to keep it in range."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn import functional

from nbtrain.worker.fp16.products import in_units, unit_for

# The kernel keeps the scores' gradients in fp16. They are at most the product of these, and far less in a long row.
_VALUE_LIMIT, _GRADIENT_LIMIT = 2.0**5, 2.0**7
_USUAL_PEAK = 8.0  # of queries and keys, whose gradients grow with each other
_HEAD = (-2, -1)


def attend_in_fp16(denoiser: nn.Module) -> None:
    """Each attention layer does so while its `in_fp16` is true."""
    layer: Any
    for layer in denoiser.modules():
        if hasattr(layer, "processor"):
            layer.in_fp16, layer.forward = True, functools.partial(_forward, layer, layer.forward)


def _forward(layer: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # diffusers looks torch's function up at every call.
    inner = functional.scaled_dot_product_attention
    if layer.in_fp16:
        functional.scaled_dot_product_attention = functools.partial(scaled_attention, inner)  # type: ignore[assignment]
    try:
        return forward(*args, **kwargs)
    finally:
        functional.scaled_dot_product_attention = inner


def scaled_attention(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    units = _units(query.detach(), key.detach(), value.detach())
    mask = attn_mask.half() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    return _Leave.apply(attend(*_Enter.apply(query, key, value, units), mask, **options), units)


@dataclass
class _Units:
    inputs: tuple[Tensor, Tensor, Tensor]
    """Of the query, the key and the value."""
    least_shrinking: Tensor
    """What large queries or keys add to the gradient's unit."""
    gradient: Tensor
    """The backward pass sets it on its way in, and undoes it on its way out."""


def _units(query: Tensor, key: Tensor, value: Tensor) -> _Units:
    queries, keys = (unit_for(vector_norm(one, torch.inf, _HEAD, keepdim=True), 1) for one in (query, key))
    # Queries shrink by as much as keys grow, which leaves the scores as they are.
    balance = unit_for((queries / keys).sqrt(), 2)
    values = unit_for(vector_norm(value, dim=-1, keepdim=True).amax(-2, keepdim=True), _VALUE_LIMIT)
    return _Units((balance, 1 / balance, values), (queries / balance / _USUAL_PEAK).clamp(min=1), values)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, units: _Units) -> tuple[Tensor, ...]:
        context.units = units
        return tuple(map(in_units, (query, key, value), units.inputs))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        units = context.units
        return *(one * (units.gradient / unit) for one, unit in zip(gradients, units.inputs, strict=True)), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, units: _Units) -> Tensor:
        context.units = units
        return output * units.inputs[2]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        units = context.units
        unit = unit_for(vector_norm(gradient, dim=_HEAD, keepdim=True), _GRADIENT_LIMIT) * units.least_shrinking
        units.gradient = unit * units.inputs[2]
        return in_units(gradient, unit), None
