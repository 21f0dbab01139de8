"""Patch Z-Image's feed-forward layers to keep less for the backward pass, so that fewer blocks are recomputed."""

from __future__ import annotations

import functools
from typing import Any

import torch
from diffusers.models.transformers.transformer_z_image import FeedForward
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn import functional

from nbtrain.worker.fp16 import products
from nbtrain.worker.patches.patch import Example, Patch

_LARGEST_KEPT = 2.0**15


def gate_leanly(model: nn.Module) -> None:
    """Make every feed-forward layer of a model use the leaner gate."""
    for layer in model.modules():
        if isinstance(layer, FeedForward):
            layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, states: Tensor) -> Tensor:
    base = getattr(layer.w1, "base_layer", layer.w1)
    is_mixed = getattr(base, "in_fp16", False) and torch.is_grad_enabled()
    return layer.w2(_Gate.apply(layer.w1(states), layer.w3(states), is_mixed))


class _Gate(torch.autograd.Function):
    """SwiGLU's product. Autograd would also keep the activated gate.

    In the mixed mode, both inputs come from products in fp16, so keeping them in scaled fp16 loses next to nothing.
    """

    @staticmethod
    def forward(ctx: Any, gate: Tensor, values: Tensor, is_mixed: bool) -> Tensor:
        ctx.is_mixed = is_mixed
        if is_mixed:
            ctx.save_for_backward(*_narrowed(gate), *_narrowed(values))
        else:
            ctx.save_for_backward(gate, values)
        return functional.silu(gate).mul_(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        if ctx.is_mixed:
            narrow_gate, gate_scale, narrow_values, values_scale = ctx.saved_tensors
            gate = narrow_gate * gate_scale
            values = narrow_values * values_scale
        else:
            gate, values = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(gradient * values, gate)
        return grad_gate, functional.silu(gate).mul_(gradient), None


def _narrowed(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a tensor in fp16, and for each token the power of two that it was divided by."""
    scale = products.scale_for(vector_norm(tensor, torch.inf, dim=-1, keepdim=True), _LARGEST_KEPT)
    return products.to_scaled_fp16(tensor, scale), scale


def _tiny_layer(device: torch.device, dtype: torch.dtype) -> Example:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layer = FeedForward(16, 32).requires_grad_(False).to(device, dtype)
        inputs = 3 * torch.randn(2, 4, 16)

    def results() -> list[Tensor]:
        states = inputs.to(device, dtype, copy=True).requires_grad_()
        with torch.enable_grad():
            output = layer(states)
            output.float().square().sum().backward()
        assert states.grad is not None
        return [output.detach(), states.grad]

    return layer, results


LEAN_GATES = Patch("lean gates", gate_leanly, _tiny_layer)
