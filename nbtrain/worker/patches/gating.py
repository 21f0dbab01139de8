"""Patch the UNet's gated feed-forward layers, which hold its largest tensors, to keep and copy fewer of them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.worker.patches.patch import Patch, tiny_unet


def gate_in_place(model: nn.Module) -> None:
    """Make every GEGLU layer of a model use the leaner forward and backward passes."""
    for layer in model.modules():
        if isinstance(layer, GEGLU):
            layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, states: Tensor) -> Tensor:
    return _Gate.apply(layer.proj(states))


class _Gate(torch.autograd.Function):
    """GEGLU's product. Autograd would also keep the activated gate, and copy to join the two halves' gradients."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        values, gate = both.chunk(2, dim=-1)
        return functional.gelu(gate).mul_(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        [both] = ctx.saved_tensors
        result = torch.empty_like(both)
        (values, gate) = both.chunk(2, dim=-1)
        (grad_values, grad_gate) = result.chunk(2, dim=-1)
        torch.ops.aten.gelu.out(gate, out=grad_values).mul_(gradient)
        torch.mul(gradient, values, out=grad_gate)
        torch.ops.aten.gelu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return result


GATES_IN_PLACE = Patch("in-place gates", gate_in_place, tiny_unet)
