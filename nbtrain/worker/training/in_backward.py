"""Update each weight as soon as the backward pass has its gradient, so that the gradients never exist together."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nbtrain.worker.optimizers.adafactor import Adafactor


class UpdatesInBackward:
    """Every picture is an update of its own.

    An overflow spoils only the gradients that come after it. Those weights stay as they are until the step is tried
    again at a lower loss scale.
    """

    def __init__(self, optimizer: Adafactor, max_norm: float) -> None:
        self.optimizer, self.max_norm = optimizer, max_norm
        self.norms: list[Tensor] = []
        self.has_begun = False
        """The weights are partly those of the next step, and not fit to be saved."""
        self.one = optimizer.param_groups[0]["params"][0].new_ones(())
        # The scaler learns of an overflow only from some optimizer's gradients.
        self.witness = torch.optim.SGD([self.one.clone()])

    @contextmanager
    def updating(self, rate_factor: float | None, scaler: torch.amp.GradScaler) -> Iterator[None]:
        """Without a rate, the gradients are only dropped."""
        loss_scale = scaler.scale(self.one)
        self.norms, self.has_begun = [], self.has_begun or rate_factor is not None
        with ExitStack() as hooks:
            for group in self.optimizer.param_groups:
                group["lr"] = group["full_rate"] * (rate_factor or 0)
                use = _drop if rate_factor is None else functools.partial(self._update, group, loss_scale)
                for weight in group["params"]:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(use))
            yield

    def norm(self, scaler: torch.amp.GradScaler) -> Tensor:
        """Of all that the step's passes have found."""
        norm: Tensor = torch.linalg.vector_norm(torch.stack(self.norms))
        self.witness.param_groups[0]["params"][0].grad = norm.clone()
        scaler.unscale_(self.witness)
        return norm

    def _update(self, group: dict[str, Any], loss_scale: Tensor, weight: Tensor) -> None:
        self.norms.append(self.optimizer.update(group, weight, loss_scale, self.max_norm))


def _drop(weight: Tensor) -> None:
    weight.grad = None
