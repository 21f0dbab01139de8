"""The LoRA layer. Its weights have peft's names, which checkpoints store."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.models.base import LoraShape
from nbtrain.worker.fp16 import products


class _Weight(nn.Module):
    def __init__(self, *shape: int, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=torch.float32, device=device))


class LoraLayer(nn.Module):
    """A frozen linear layer or convolution, and an fp32 adapter. It acts as its base while `matrices` is None."""

    def __init__(self, base: Any, shape: LoraShape) -> None:
        super().__init__()
        self.base_layer, self.scale, self.is_dora = base, shape.alpha / shape.rank, shape.dora
        self.matrices: tuple[Tensor, Tensor] | None = None
        """The down and the scaled up matrix, in the base's dtype."""
        device, rank = next(base.parameters()).device, shape.rank
        lengths: tuple[int, ...]
        if isinstance(base, nn.Conv2d):
            self.lora_A = _Weight(rank, base.in_channels, *base.kernel_size, device=device)
            self.lora_B = _Weight(base.out_channels, rank, 1, 1, device=device)
            lengths = (1, base.out_channels, 1, 1)
        else:
            self.lora_A = _Weight(rank, base.in_features, device=device)
            self.lora_B = _Weight(base.out_features, rank, device=device)
            lengths = (base.out_features,)
        if self.is_dora:
            self.lora_magnitude_vector = _Weight(*lengths, device=device)
            self.lora_magnitude_vector.weight.data.copy_(self._row_lengths().view(lengths))

    def forward(self, inputs: Tensor) -> Tensor:
        base = self.base_layer
        if self.matrices is None:
            return base(inputs)
        down, up = self.matrices
        if isinstance(base, nn.Conv2d):
            change = functional.conv2d(functional.conv2d(inputs, down, None, base.stride, base.padding), up)
            return self._rescaled(base(inputs) + change, (-1, 1, 1))
        if getattr(base, "in_fp16", False):
            return self._rescaled(products.linear(inputs, base, down, up), (-1,))
        # On plain rows the sum can be made in place, by the product's own kernel.
        rows = inputs.flatten(0, -2)
        return self._rescaled(base(rows).addmm_(rows @ down.T, up.T), (-1,)).unflatten(0, inputs.shape[:-1])

    @torch.no_grad()
    def take(self, down: Tensor, up: Tensor, lengths: Tensor | None) -> None:
        """Without `lengths`, a DoRA gets those at which it acts as the plain LoRA does."""
        self.lora_A.weight.copy_(down)
        self.lora_B.weight.copy_(up.view(self.lora_B.weight.shape))
        if not self.is_dora:
            return
        if lengths is None:
            dtype = self.base_layer.weight.dtype
            self.matrices = self.lora_A.weight.to(dtype), (self.lora_B.weight * self.scale).to(dtype)
            lengths, self.matrices = self._row_lengths(), None
        self.lora_magnitude_vector.weight.copy_(lengths.view(self.lora_magnitude_vector.weight.shape))

    @torch.no_grad()
    def _row_lengths(self) -> Tensor:
        weight = self.base_layer.weight.flatten(1)
        if self.matrices:
            weight = torch.addmm(weight, self.matrices[1].flatten(1), self.matrices[0].flatten(1))
        return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)

    def _rescaled(self, output: Tensor, per_channel: tuple[int, ...]) -> Tensor:
        if not self.is_dora:
            return output
        # The gain is close to 1, where half precision would round away what was learned.
        excess = (self.lora_magnitude_vector.weight.flatten() / self._row_lengths() - 1).to(output.dtype)
        bias = self.base_layer.bias
        unbiased = output if bias is None else output - bias.view(per_channel)
        return torch.addcmul(output, unbiased, excess.view(per_channel))
