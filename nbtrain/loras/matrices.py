"""Hold a LoRA as numpy matrices, add several LoRAs up, and reduce the rank of one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from nbtrain.loras.shapes import is_spatial
from nbtrain.models.base import LoraShape


@dataclass(frozen=True)
class Matrices:
    """One layer's adapter, in fp32. It adds `alpha / rank * up @ down` to the layer's weight."""

    down: np.ndarray
    """Its shape is (rank, inputs), followed by the kernel's height and width for a convolution."""
    up: np.ndarray
    """Its shape is (outputs, rank)."""
    alpha: float
    lengths: np.ndarray | None = None
    """A DoRA's magnitude vector, which has the length of each row of the adapted weight."""

    @property
    def rank(self) -> int:
        """Return the inner dimension of `up @ down`."""
        return len(self.down)

    @property
    def shape(self) -> LoraShape:
        """Return the rank and alpha, and whether this is a DoRA."""
        return LoraShape(self.rank, self.alpha, self.lengths is not None)

    @property
    def is_convolution(self) -> bool:
        """Return whether the adapted layer is a convolution, of any kernel size."""
        return self.down.ndim == 4

    def with_alpha(self, alpha: float) -> Matrices:
        """Return an adapter with another alpha and the same effect, by rescaling the up matrix."""
        return replace(self, up=self.up * (self.alpha / alpha), alpha=alpha)


Adapters = dict[str, Matrices]
"""A LoRA's adapters, by layer name."""


def added_up(loras: Iterable[tuple[Adapters, float]]) -> Adapters:
    """Return one LoRA with exactly the effect of several, each at its strength. Their ranks add up."""
    scaled_by_layer = defaultdict(list)
    for adapters, strength in loras:
        for name, adapter in adapters.items():
            scale = strength * (adapter.alpha / adapter.rank)
            scaled_by_layer[name].append(replace(adapter, up=adapter.up * scale))

    merged = {}
    for name, scaled in scaled_by_layer.items():
        down = np.concatenate([adapter.down for adapter in scaled])
        up = np.concatenate([adapter.up for adapter in scaled], axis=1)
        merged[name] = Matrices(down, up, alpha=float(len(down)), lengths=scaled[0].lengths)
    return merged


class Kept(float):
    """The share of a LoRA's weight change that a resized copy keeps, measured by the sum of squares."""

    least: tuple[str, float]
    """The layer that keeps the smallest share, and that share."""

    def __repr__(self) -> str:
        return f"It keeps {self:.1%} of the original's change, and least of {self.least[0]}: {self.least[1]:.1%}."

    __str__ = __repr__


def resized(adapters: Adapters, rank: int, conv_rank: int) -> tuple[Adapters, Kept]:
    """Return the nearest LoRA of at most `rank`, or `conv_rank` in 3x3 convolutions, and how much it keeps."""
    smaller = {}
    kept_squares = {}
    all_squares = {}
    for name, adapter in adapters.items():
        new_rank = conv_rank if is_spatial(adapter.down.shape) else rank
        smaller[name], kept_squares[name], all_squares[name] = _truncate(adapter, new_rank)

    kept = Kept(_share(sum(kept_squares.values()), sum(all_squares.values())))
    shares = {name: _share(kept_squares[name], all_squares[name]) for name in adapters}
    kept.least = min(shares.items(), key=lambda item: item[1])
    return smaller, kept


def _share(part: float, whole: float) -> float:
    if not whole:
        return 1.0
    return part / whole


def _truncate(adapter: Matrices, rank: int) -> tuple[Matrices, float, float]:
    """Return the nearest adapter of at most `rank`, the squared norm of its change, and that of the original's."""
    # After a QR decomposition of each matrix, the SVD of a small core gives that of up @ down, which is never formed.
    q_up, r_up = np.linalg.qr(adapter.up)
    q_down, r_down = np.linalg.qr(adapter.down.reshape(adapter.rank, -1).T)
    core = r_up @ r_down.T * (adapter.alpha / adapter.rank)
    left, singular_values, right = np.linalg.svd(core, full_matrices=False)
    squares = np.square(singular_values, dtype=np.float64)
    total = float(squares.sum())
    if rank >= adapter.rank:
        return adapter, total, total

    # Each matrix takes the root of the singular values.
    roots = np.sqrt(singular_values[:rank])
    new_rank = len(roots)
    down = (roots[:, None] * right[:rank] @ q_down.T).reshape(new_rank, *adapter.down.shape[1:])
    up = q_up @ left[:, :rank] * roots
    return Matrices(down, up, float(new_rank), adapter.lengths), float(squares[:rank].sum()), total
