"""Implement LoHa, whose change is the elementwise product of two low-rank matrices."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from nbtrain.models.base import LoraShape
from nbtrain.worker.adapters.factored import Branch, FactoredAdapter

_FIRST_DEVIATIONS = {"hada_w1_a": 0.1, "hada_w1_b": 1.0, "hada_w2_a": 0.0, "hada_w2_b": 1.0}  # LyCORIS'


class LohaBranch(Branch):
    """Builds the change of one layer at a time, since this product cannot be applied factor by factor."""

    @classmethod
    def sizes(cls, shape: LoraShape, weight: tuple[int, ...]) -> dict[str, tuple[int, int]]:
        """Return the sizes of the two pairs of matrices."""
        up = (weight[0], shape.rank)
        down = (shape.rank, math.prod(weight[1:]))
        return {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down}

    @classmethod
    def first_values(cls, role: str, size: torch.Size, generator: torch.Generator) -> Tensor:
        """Return Gaussian noise, but zeros for one of the four matrices."""
        return torch.randn(size, generator=generator) * _FIRST_DEVIATIONS[role]

    def change(self, inputs: Tensor) -> Tensor:
        """Return the inputs times the product."""
        first = (self.get_parameter("hada_w1_a") * self.scale) @ self.get_parameter("hada_w1_b")
        second = self.get_parameter("hada_w2_a") @ self.get_parameter("hada_w2_b")
        weight = (first * second).to(inputs.dtype)
        if not self.kernel:
            return functional.linear(inputs, weight)
        return functional.conv2d(inputs, weight.view(len(weight), -1, *self.kernel), **self.geometry)


class Loha(FactoredAdapter):
    """The LoHa `Adapter`."""

    kind = "loha"
    branch = LohaBranch
