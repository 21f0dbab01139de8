"""Keep an exponential moving average (EMA) of the trained weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from nbtrain.worker import meter
from nbtrain.worker.devices import Offloaded, Resident, in_chunks

Chunk = Offloaded[str] | Resident[str]


class Ema:
    """The moving average of `weights`, kept on the device or offloaded to host RAM."""

    def __init__(self, weights: Mapping[str, Tensor], decay: float, offloaded: bool) -> None:
        self.weights = weights
        self.decay = decay
        device = next(iter(weights.values())).device
        self.chunks: list[Chunk] = []
        for chunk in in_chunks(weights):
            if offloaded:
                self.chunks.append(Offloaded(chunk, device))
            else:
                self.chunks.append(Resident(chunk))

    def update(self, step: int) -> None:
        """Move the average toward the current weights."""
        # Without the ramp, a short run would export little but its starting point.
        decay = min(self.decay, (1 + step) / (10 + step))
        for chunk in self.chunks:
            self._move_toward_weights(chunk, 1 - decay)

    def load(self, stored: Mapping[str, Tensor]) -> None:
        """Restore the average from a checkpoint's tensors."""
        for chunk in self.chunks:
            chunk.write(stored)

    def items(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight's name and average, reading one chunk at a time."""
        for chunk in self.chunks:
            yield from chunk.read().items()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averaged weights into the model for the length of a `with` block."""
        swapped = []
        try:
            for chunk in self.chunks:
                self._swap(chunk)
                swapped.append(chunk)
            yield
        finally:
            for chunk in swapped:
                self._swap(chunk)

    @torch.no_grad()
    def _move_toward_weights(self, chunk: Chunk, share: float) -> None:
        with chunk.on_device() as values:
            torch._foreach_lerp_(list(values.values()), [self.weights[name] for name in values], share)

    @torch.no_grad()
    def _swap(self, chunk: Chunk) -> None:
        """Exchange the weights and their averages. This goes through the host, so that it works on a full device."""
        held = {name: meter.to_host(value) for name, value in chunk.read().items()}
        chunk.write(self.weights)
        for name, value in held.items():
            self.weights[name].copy_(value)
