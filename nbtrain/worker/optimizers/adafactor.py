"""Implement Adafactor: Adam without momentum, whose second moment is one number for each row and each column."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.optimizer import ParamsT

_DECAY_EXPONENT = 0.8  # Shazeer and Stern's: update n has the weight n ** -0.8 in the averages
_TINY = 1e-30


# Why not torch's: this one takes the learning rate as it is, updates one weight at a time during the backward pass, and
# never waits for the device. That fits a full SDXL fine-tune on a T4, at a traced peak of 12.66 GiB. On the practice
# model it scores 0.85 after 200 steps, against AdamW's 0.69 (docs/measurements.md).
class Adafactor(torch.optim.Optimizer):
    """Adafactor with update clipping, for weights of any shape."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def init_state(self, _group: dict[str, Any], weight: Tensor, *_place: int) -> None:
        """Allocate a weight's state. The signature is that of bitsandbytes' optimizers."""
        rows = len(torch.atleast_1d(weight))
        self.state[weight] = {
            "rows": weight.new_zeros(rows, 1),
            "columns": weight.new_zeros(1, weight.numel() // rows),
            "count": weight.new_zeros(()),
        }

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.update(group, weight)

    @torch.no_grad()
    def update(
        self, group: dict[str, Any], weight: Any, loss_scale: Tensor | float = 1.0, max_norm: float = math.inf
    ) -> Tensor:
        """Update one weight, free its gradient and return the gradient's norm. A non-finite one changes nothing."""
        if not self.state[weight]:
            self.init_state(group, weight)
        state = self.state[weight]
        gradient = weight.grad.reshape(len(state["rows"]), -1)
        weight.grad = None
        # `is_finite` is used as a factor below, because branching on it would wait for the device.
        norm = vector_norm(gradient) / loss_scale
        is_finite = norm.isfinite()
        gradient.mul_(torch.where(is_finite, (max_norm / norm).clamp(max=1) / loss_scale, 0)).nan_to_num_(0)
        share = state["count"].add_(is_finite).clamp(min=1).pow(-_DECAY_EXPONENT) * is_finite
        rows = state["rows"].lerp_(vector_norm(gradient, dim=1, keepdim=True).square(), share)
        columns = state["columns"].lerp_(vector_norm(gradient, dim=0, keepdim=True).square(), share)
        gradient.mul_((rows / rows.sum().clamp(min=_TINY)).clamp(min=_TINY).rsqrt())
        gradient.mul_(columns.clamp(min=_TINY).rsqrt())
        # However sudden a gradient is, the update's root mean square stays within the rate.
        excess = (vector_norm(gradient) / math.sqrt(gradient.numel())).clamp(min=1)
        weight.mul_(1 - group["lr"] * group["weight_decay"] * is_finite)
        weight.addcdiv_(gradient.view(weight.shape), excess, value=-group["lr"])
        return norm
