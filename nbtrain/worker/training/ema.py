"""An exponential moving average of the trained weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from nbtrain.worker import meter


class Average:
    def __init__(self, weights: Mapping[str, Tensor], decay: float, on_host: bool) -> None:
        self.weights, self.decay = weights, decay
        self.values = {
            name: meter.to_host(weight) if on_host else weight.detach().clone() for name, weight in weights.items()
        }

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Without the ramp, a short run would export little but its starting point.
        decay = min(self.decay, (1 + step) / (10 + step))
        for name, value in self.values.items():
            value.lerp_(self.weights[name].to(value.device), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Let the model use the average for a while."""
        swapped = []
        try:
            for name in self.values:
                self._swap(name)
                swapped.append(name)
            yield
        finally:
            for name in swapped:
                self._swap(name)

    @torch.no_grad()
    def _swap(self, name: str) -> None:
        held = meter.to_host(self.weights[name])
        self.weights[name].copy_(self.values[name])
        self.values[name].copy_(held)
