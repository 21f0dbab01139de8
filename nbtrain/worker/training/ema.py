"""An exponential moving average of the trained weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from nbtrain.worker import meter
from nbtrain.worker.devices import Offloaded, Resident, in_chunks

Chunk = Offloaded[str] | Resident[str]


class Average:
    def __init__(self, weights: Mapping[str, Tensor], decay: float, offloaded: bool) -> None:
        self.weights, self.decay, device = weights, decay, next(iter(weights.values())).device
        self.chunks: Sequence[Chunk] = (
            [Offloaded(chunk, device) for chunk in in_chunks(weights)] if offloaded else [Resident(weights)]
        )

    def update(self, step: int) -> None:
        # Without the ramp, a short run would export little but its starting point.
        decay = min(self.decay, (1 + step) / (10 + step))
        for chunk in self.chunks:
            _change(chunk, lambda name, value: value.lerp_(self.weights[name], 1 - decay))

    def load(self, stored: Mapping[str, Tensor]) -> None:
        for chunk in self.chunks:
            _change(chunk, lambda name, value: value.copy_(stored[name]))

    def items(self) -> Iterator[tuple[str, Tensor]]:
        for chunk in self.chunks:
            yield from chunk.read().items()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Let the model use the average for a while."""
        swapped = []
        try:
            for chunk in self.chunks:
                _change(chunk, self._swap)
                swapped.append(chunk)
            yield
        finally:
            for chunk in swapped:
                _change(chunk, self._swap)

    def _swap(self, name: str, value: Tensor) -> None:
        held = meter.to_host(self.weights[name])
        self.weights[name].copy_(value)
        value.copy_(held)


@torch.no_grad()
def _change(chunk: Chunk, change: Callable[[str, Tensor], object]) -> None:
    with chunk.on_device() as values:
        for name, value in values.items():
            change(name, value)
