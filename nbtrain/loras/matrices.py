"""A LoRA as numbers, and what can be done with them."""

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
    """Rank by inputs, and then a convolution's kernel."""
    up: np.ndarray
    """Outputs by rank."""
    alpha: float
    lengths: np.ndarray | None = None
    """Of a DoRA's rows."""

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def shape(self) -> LoraShape:
        return LoraShape(self.rank, self.alpha, self.lengths is not None)

    def with_alpha(self, alpha: float) -> Matrices:
        """The same effect."""
        return replace(self, up=self.up * (self.alpha / alpha), alpha=alpha)


Adapters = dict[str, Matrices]
"""By the layers' names."""


def added_up(loras: Iterable[tuple[Adapters, float]]) -> Adapters:
    """One LoRA with the effect of all, each at its strength. That is exact, since their ranks add up."""
    by_layer = defaultdict(list)
    for adapters, strength in loras:
        for name, one in adapters.items():
            by_layer[name].append(replace(one, up=one.up * (strength * (one.alpha / one.rank))))
    return {
        name: Matrices(
            np.concatenate([one.down for one in stack]),
            np.concatenate([one.up for one in stack], axis=1),
            float(sum(one.rank for one in stack)),
            stack[0].lengths,
        )
        for name, stack in by_layer.items()
    }


class Kept(float):
    """The share of a LoRA's change that a smaller one keeps, by the sum of squares."""

    least: tuple[str, float]
    """The layer that keeps the smallest share, and that share."""

    def __repr__(self) -> str:
        return f"It keeps {self:.1%} of the original's change, and least of {self.least[0]}: {self.least[1]:.1%}."

    __str__ = __repr__


def resized(adapters: Adapters, rank: int, conv_rank: int) -> tuple[Adapters, Kept]:
    cut = {name: _truncated(one, conv_rank if is_spatial(one.down.shape) else rank) for name, one in adapters.items()}
    whole = sum(total for _, _, total in cut.values())
    kept = Kept(sum(part for _, part, _ in cut.values()) / whole if whole else 1)
    shares = {name: part / total if total else 1.0 for name, (_, part, total) in cut.items()}
    kept.least = min(shares.items(), key=lambda item: item[1])
    return {name: one for name, (one, _, _) in cut.items()}, kept


def _truncated(one: Matrices, rank: int) -> tuple[Matrices, float, float]:
    """The nearest adapter of at most `rank`, with the squared sizes of what it keeps and of the whole change."""
    # The SVD of a small core gives that of the whole product, which is never formed.
    (outputs, of_up), (inputs, of_down) = np.linalg.qr(one.up), np.linalg.qr(one.down.reshape(one.rank, -1).T)
    left, sizes, right = np.linalg.svd(of_up @ of_down.T * (one.alpha / one.rank), full_matrices=False)
    squares = np.square(sizes, dtype=np.float64)
    if rank >= one.rank:
        return one, float(squares.sum()), float(squares.sum())
    roots = np.sqrt(sizes[:rank])
    down = (roots[:, None] * right[:rank] @ inputs.T).reshape(len(roots), *one.down.shape[1:])
    smaller = Matrices(down, outputs @ left[:, :rank] * roots, float(len(roots)), one.lengths)
    return smaller, float(squares[:rank].sum()), float(squares.sum())
