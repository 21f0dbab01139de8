"""Update each weight as soon as the backward pass has its gradient, so that the gradients never exist together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nbtrain.worker.optimizers.adafactor import Adafactor


class UpdatesInBackward:
    """Run the optimizer from gradient hooks, so that every pass is an update of its own.

    An overflow spoils only the gradients that come after it. Those weights stay as they are until the step is tried
    again at a lower loss scale.
    """

    def __init__(self, optimizer: Adafactor, max_norm: float) -> None:
        self.optimizer = optimizer
        self.max_norm = max_norm
        self.norms: list[Tensor] = []
        self.is_mid_step = False
        """True while some weights already belong to the next step, so that they must not be saved."""
        self.one = optimizer.param_groups[0]["params"][0].new_ones(())
        # The scaler learns of an overflow only from some optimizer's gradients.
        self.overflow_probe = torch.optim.SGD([self.one.clone()])

    @contextmanager
    def updating(self, rate_factor: float | None, scaler: torch.amp.GradScaler) -> Iterator[None]:
        """Update the weights during the backward passes of a `with` block. Without a rate, only drop the gradients."""
        loss_scale = scaler.scale(self.one)
        self.norms = []
        if rate_factor is not None:
            self.is_mid_step = True
        with ExitStack() as hooks:
            for group in self.optimizer.param_groups:
                group["lr"] = group["full_rate"] * (rate_factor or 0)
                hook: Callable[[Tensor], None] = _drop
                if rate_factor is not None:
                    hook = functools.partial(self._update, group, loss_scale)
                for weight in group["params"]:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
            yield

    def norm(self, scaler: torch.amp.GradScaler) -> Tensor:
        """Return the norm of all the step's gradients, and let the scaler see whether it overflowed."""
        norm: Tensor = torch.linalg.vector_norm(torch.stack(self.norms))
        self.overflow_probe.param_groups[0]["params"][0].grad = norm.clone()
        scaler.unscale_(self.overflow_probe)
        return norm

    def _update(self, group: dict[str, Any], loss_scale: Tensor, weight: Tensor) -> None:
        self.norms.append(self.optimizer.update(group, weight, loss_scale, self.max_norm))


def _drop(weight: Tensor) -> None:
    weight.grad = None
