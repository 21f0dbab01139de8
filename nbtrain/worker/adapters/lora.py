"""Run peft's LoRA layers with a third of the operators, and without autocast.

Under autocast, each layer casts its two matrices and its input on the way in, and their gradients on the way back, and
every norm runs through fp32 copies. Here all matrices are cast together, once a pass, and the frozen model runs in its
own dtype, as it does when it draws pictures.
"""

from __future__ import annotations

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional


class Lora:
    """Takes over every adapted layer of `module`. They act as their base layers until `switch_on`."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.layers = [_Layer(layer) for layer in module.modules() if isinstance(layer, LoraLayer)]

    def switch_on(self, strength: float = 1.0) -> None:
        """Use the weights as they are now. Gradients flow back to them, once."""
        self.switch_off()
        if not self.layers:
            return
        adapted = [layer.adapted for layer in self.layers]
        downs = self._cast([layer.lora_A.default.weight for layer in adapted], 1.0)
        ups = self._cast([layer.lora_B.default.weight for layer in adapted], strength * adapted[0].scaling["default"])
        for layer, down, up in zip(self.layers, downs, ups, strict=True):
            layer.matrices = down, up

    def switch_off(self) -> None:
        for layer in self.layers:
            layer.matrices = None

    @torch.no_grad()
    def reset_lengths(self) -> None:
        """Make a DoRA start as its base. peft measures the rows in the base's dtype, which rounds."""
        for layer in self.layers:
            if layer.is_dora:
                layer.lengths.copy_(layer.row_lengths(None).view_as(layer.lengths))

    def _cast(self, weights: list[Tensor], factor: float) -> list[Tensor]:
        if factor == 1 and weights[0].dtype == self.dtype:
            return weights
        joined = torch.cat([weight.flatten() for weight in weights])
        pieces = (joined if factor == 1 else joined * factor).to(self.dtype).split([one.numel() for one in weights])
        return [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]


class _Layer:
    def __init__(self, adapted: Any) -> None:
        self.adapted, self.is_dora = adapted, adapted.use_dora["default"]
        self.matrices: tuple[Tensor, Tensor] | None = None
        adapted.forward = self.forward

    @property
    def lengths(self) -> Tensor:
        return self.adapted.lora_magnitude_vector["default"].weight

    def forward(self, inputs: Tensor) -> Tensor:
        base = self.adapted.base_layer
        if self.matrices is None:
            return base(inputs)
        down, up = self.matrices
        if isinstance(base, nn.Conv2d):
            change = functional.conv2d(functional.conv2d(inputs, down, None, base.stride, base.padding), up)
            return self._rescaled(base(inputs) + change, (-1, 1, 1))
        # On plain rows the sum can be made in place, by the product's own kernel.
        rows = inputs.flatten(0, -2)
        return self._rescaled(base(rows).addmm_(rows @ down.T, up.T), (-1,)).unflatten(0, inputs.shape[:-1])

    @torch.no_grad()
    def row_lengths(self, matrices: tuple[Tensor, Tensor] | None) -> Tensor:
        weight = self.adapted.base_layer.weight.flatten(1)
        if matrices:
            weight = torch.addmm(weight, matrices[1].flatten(1), matrices[0].flatten(1))
        return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)

    def _rescaled(self, output: Tensor, per_channel: tuple[int, ...]) -> Tensor:
        if not self.is_dora:
            return output
        # The gain is close to 1, where half precision would round away what was learned.
        excess = (self.lengths.flatten() / self.row_lengths(self.matrices) - 1).to(output.dtype)
        bias = self.adapted.base_layer.bias
        unbiased = output if bias is None else output - bias.view(per_channel)
        return torch.addcmul(output, unbiased, excess.view(per_channel))
