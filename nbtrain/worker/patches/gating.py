"""The UNet's gated feed-forward, which holds its largest tensors, with fewer of them kept and copied."""

from __future__ import annotations

import functools
from typing import Any

import torch
from diffusers.models.activations import GEGLU
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.worker.patches.patch import Patch, tiny_unet


def gate_in_place(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, GEGLU):
            layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, states: Tensor) -> Tensor:
    return _Gate.apply(layer.proj(states))


class _Gate(torch.autograd.Function):
    """Autograd would also keep the activated gate, and join the two halves' gradients with a copy."""

    @staticmethod
    def forward(context: Any, both: Tensor) -> Tensor:
        context.save_for_backward(both)
        values, gate = both.chunk(2, dim=-1)
        return functional.gelu(gate).mul_(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        [both] = context.saved_tensors
        result = torch.empty_like(both)
        (values, gate), (of_values, of_gate) = both.chunk(2, dim=-1), result.chunk(2, dim=-1)
        torch.ops.aten.gelu.out(gate, out=of_values).mul_(gradient)
        torch.mul(gradient, values, out=of_gate)
        torch.ops.aten.gelu_backward.grad_input(of_gate, gate, grad_input=of_gate)
        return result


GATES_IN_PLACE = Patch("in-place gates", gate_in_place, tiny_unet)
