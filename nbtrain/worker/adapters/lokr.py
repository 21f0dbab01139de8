"""Implement LoKr, whose change is the Kronecker product of a small matrix and a large one. It is never built."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from nbtrain.models.base import LoraShape
from nbtrain.settings.defaults import FULL_MATRIX
from nbtrain.worker.adapters.factored import Branch, FactoredAdapter


class LokrBranch(Branch):
    """Cuts the inputs into groups, applies the large matrix to each group, and mixes the groups with the small one."""

    @classmethod
    def sizes(cls, shape: LoraShape, weight: tuple[int, ...]) -> dict[str, tuple[int, int]]:
        """Return the small matrix's size, and the large one's, whole or as two of the shape's rank."""
        assert shape.small
        rows = weight[0] // shape.small[0]
        inputs = math.prod(weight[1:]) // shape.small[1]
        if shape.rank == FULL_MATRIX:
            return {"lokr_w1": shape.small, "lokr_w2": (rows, inputs)}
        return {"lokr_w1": shape.small, "lokr_w2_a": (rows, shape.rank), "lokr_w2_b": (shape.rank, inputs)}

    @classmethod
    def first_values(cls, role: str, size: torch.Size, generator: torch.Generator) -> Tensor:
        """Return zeros for the matrix that meets the inputs, and for the others what torch gives a linear layer."""
        if role in ("lokr_w2", "lokr_w2_b"):
            return torch.zeros(size)
        return (2 * torch.rand(size, generator=generator) - 1) / math.sqrt(size[1])

    def change(self, inputs: Tensor) -> Tensor:
        """Return the inputs times the Kronecker product."""
        small = (self.get_parameter("lokr_w1") * self.scale).to(inputs.dtype)
        roles = ["lokr_w2"] if hasattr(self, "lokr_w2") else ["lokr_w2_b", "lokr_w2_a"]
        first, *rest = (self.get_parameter(role).to(inputs.dtype) for role in roles)
        groups = small.shape[1]
        if not self.kernel:
            hidden = small @ (inputs.unflatten(-1, (groups, -1)) @ first.T)
            for matrix in rest:
                hidden = hidden @ matrix.T
            return hidden.flatten(-2)

        count = len(inputs)
        by_group = inputs.reshape(count * groups, -1, *inputs.shape[2:])
        hidden = functional.conv2d(by_group, first.view(len(first), -1, *self.kernel), **self.geometry)
        for matrix in rest:
            hidden = functional.conv2d(hidden, matrix[..., None, None])
        return (small @ hidden.reshape(count, groups, -1)).view(count, -1, *hidden.shape[2:])


class Lokr(FactoredAdapter):
    """The LoKr `Adapter`."""

    kind = "lokr"
    branch = LokrBranch
