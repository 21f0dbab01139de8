"""Implement Muon: momentum with all singular values set to about 1, so that a LoRA learns in every rank at once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_MOMENTUM = 0.9
_UPDATE_SIZE = 0.3  # a root mean square near AdamW's, so that a learning rate means the same to both
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients for the Newton-Schulz iteration
_ITERATIONS = 5
_MOST_STACKED = 2**22  # values, which keeps the update's own memory far below a pass's


# Why not torch's: it takes only matrices, computes in bf16, which a T4 lacks, and launches some twenty kernels for each
# matrix. This one updates all weights of one shape together. docs/fast-recipe.md measures what Muon adds to quality.
class Muon(torch.optim.Optimizer):
    """Muon for weights of any shape. A convolution counts as its flattened matrix, and a vector as one column."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def init_state(self, _group: dict[str, Any], weight: Tensor, *_place: int) -> None:
        """Allocate a weight's state. The signature is that of bitsandbytes' optimizers."""
        self.state[weight] = {"momentum": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        for group in self.param_groups:
            for weights in _alike([weight for weight in group["params"] if weight.grad is not None]):
                self._update(group, weights)

    def _update(self, group: dict[str, Any], weights: list[Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.init_state(group, weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients = [one.grad for one in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov = torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM)
        matrices = nesterov.reshape(len(weights), len(torch.atleast_1d(weights[0])), -1)
        updates = orthogonalised(matrices).contiguous().view_as(nesterov)
        size = _UPDATE_SIZE * math.sqrt(max(matrices.shape[1:]))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * size)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in a stack to between 0.7 and 1.2.

    Unlike an SVD, this never waits for the device.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _POLYNOMIAL
    result = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-18)
    for _ in range(_ITERATIONS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result


def _alike(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield groups of weights that have one shape, and are small enough to be stacked."""
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape].append(weight)
    for shape, same in by_shape.items():
        count = max(1, _MOST_STACKED // shape.numel())
        yield from (same[start : start + count] for start in range(0, len(same), count))
