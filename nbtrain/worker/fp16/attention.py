"""Compute attention on fp32 tensors in fp16, with a power-of-two scale for each head that keeps it in range."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn import functional

from nbtrain.worker.fp16.products import scale_for, to_scaled_fp16

# The kernel keeps the scores' gradients in fp16. They are at most the product of these, and far less in a long row.
_VALUE_LIMIT = 2.0**5
_GRADIENT_LIMIT = 2.0**7
_USUAL_PEAK = 8.0  # of queries and keys, whose gradients grow with each other
_HEAD = (-2, -1)


def attend_in_fp16(denoiser: nn.Module) -> None:
    """Make each attention layer of a denoiser use `scaled_attention` while its `in_fp16` is true."""
    layer: Any
    for layer in denoiser.modules():
        if hasattr(layer, "processor"):
            layer.in_fp16 = True
            layer.forward = functools.partial(_forward, layer, layer.forward)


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
    """Call the attention function `attend` in fp16, and return its result in fp32."""
    scales = _choose_scales(query.detach(), key.detach(), value.detach())
    if attn_mask is not None and attn_mask.is_floating_point():
        mask: Tensor | None = attn_mask.half()
    else:
        mask = attn_mask
    return _ToFp32.apply(attend(*_ToFp16.apply(query, key, value, scales), mask, **options), scales)


@dataclass
class _Scales:
    """The scales of one attention call, which its forward and backward passes share."""

    inputs: tuple[Tensor, Tensor, Tensor]
    """The scales of the query, the key and the value."""
    gradient_factor: Tensor
    """The factor that large queries or keys add to the gradient's scale."""
    gradient: Tensor
    """The gradient's scale, which the backward pass sets before the kernel and undoes after it."""


def _choose_scales(query: Tensor, key: Tensor, value: Tensor) -> _Scales:
    queries, keys = (scale_for(vector_norm(one, torch.inf, _HEAD, keepdim=True), 1) for one in (query, key))
    # Queries shrink by as much as keys grow, which leaves the scores as they are.
    balance = scale_for((queries / keys).sqrt(), 2)
    values = scale_for(vector_norm(value, dim=-1, keepdim=True).amax(-2, keepdim=True), _VALUE_LIMIT)
    return _Scales((balance, 1 / balance, values), (queries / balance / _USUAL_PEAK).clamp(min=1), values)


class _ToFp16(torch.autograd.Function):
    """Scale the query, key and value into fp16, and their gradients back into fp32."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scales: _Scales) -> tuple[Tensor, ...]:
        ctx.scales = scales
        return tuple(map(to_scaled_fp16, (query, key, value), scales.inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        scales = ctx.scales
        return *(one * (scales.gradient / scale) for one, scale in zip(gradients, scales.inputs, strict=True)), None


class _ToFp32(torch.autograd.Function):
    """Scale the output back into fp32, and its gradient into fp16."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, scales: _Scales) -> Tensor:
        ctx.scales = scales
        return output * scales.inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        scales = ctx.scales
        scale = scale_for(vector_norm(gradient, dim=_HEAD, keepdim=True), _GRADIENT_LIMIT) * scales.gradient_factor
        scales.gradient = scale * scales.inputs[2]
        return to_scaled_fp16(gradient, scale), None
