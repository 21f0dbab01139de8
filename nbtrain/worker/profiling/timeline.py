"""Record memory and FLOPs as formulas in the batch size, the image size and the rank.

The trace is run at sizes that are primes found in no weight's shape. Dividing a tensor's size by them then shows how it
grows, so one trace gives the figure for every size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from nbtrain.planning.profile import Formula
from nbtrain.worker.meter import Meter
from nbtrain.worker.profiling.operators import operator_flops

# A formula's terms are products of the micro-batch (m), the latent pixels (p) and the rank (r), such as "mpp".
TERMS = ["m" * m + "p" * p + "r" * r for m, p, r in itertools.product(range(2), range(3), range(2))]
# The matrix that multiplies a formula by p.
_TIMES_PIXELS = np.array([[sorted(term + "p") == sorted(product) for term in TERMS] for product in TERMS], dtype=float)


class Timeline(Meter):
    """A meter that keeps every allocation and free in order, where `Meter` keeps only their sum."""

    def __init__(self, batch: int, side_prime: int, latent_side: int, rank: int, joint: tuple[int, int] | None) -> None:
        """If text and image tokens share a sequence, `joint` is the text's length and the latent pixels in a token."""
        super().__init__()
        self.joint = joint
        self.sequence = 0
        if joint:
            text_tokens, pixels_per_token = joint
            self.sequence = text_tokens + latent_side**2 // pixels_per_token
        self.marks = {"m": (batch, batch), "p": (side_prime**2, latent_side**2), "r": (rank, rank)}
        self.changes: list[int] = [0]
        self.flops = np.zeros(len(TERMS))

    @property
    def now(self) -> int:
        """Return the index of the latest change."""
        return len(self.changes) - 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if flops := operator_flops(func, args, kwargs or {}, result):
            self.flops = self.flops + self.vector(flops)
        return result

    def change(self, size: int) -> None:
        """Append an allocation, or a free if `size` is negative."""
        self.changes.append(size)

    def vector(self, amount: int) -> np.ndarray:
        """Return the formula that explains `amount`, as one coefficient for each of `TERMS`."""
        if self.joint and amount and amount % self.sequence == 0:
            each = self.vector(amount // self.sequence)
            return each * self.joint[0] + _TIMES_PIXELS @ each / self.joint[1]
        term = ""
        coefficient = float(amount)
        for letter, (prime, value) in self.marks.items():
            while amount and amount % prime == 0 and term + letter in TERMS:
                term += letter
                amount //= prime
                coefficient /= value
        return np.eye(len(TERMS))[TERMS.index(term)] * coefficient

    def history(self) -> np.ndarray:
        """Return the live bytes after each change, as one row of coefficients for each."""
        vectors = {size: self.vector(size) for size in set(self.changes)}
        return np.cumsum([vectors[size] for size in self.changes], axis=0)


def unused_primes(dimensions: Iterable[int]) -> list[int]:
    """Return the first three primes from 13 up that divide none of the dimensions."""
    sizes = set(dimensions) - {0}
    primes: list[int] = []
    candidate = 13
    while len(primes) < 3:
        is_prime = all(candidate % divisor for divisor in range(2, candidate))
        if is_prime and all(size % candidate for size in sizes):
            primes.append(candidate)
        candidate += 1
    return primes


def formula(vector: np.ndarray) -> Formula:
    """Turn a row of coefficients into a profile's formula: rounded, and without negligible terms."""
    return {term: float(f"{value:.5g}") for term, value in zip(TERMS, vector, strict=True) if abs(value) > 1e-3}


def highest(rows: np.ndarray, pixels: int) -> list[Formula]:
    """Return the formulas of the rows that are the peak for some job, small or large, at low or high rank."""
    jobs = []
    for images, scale in ((1, 0.25), (1, 1), (2, 1), (16, 1)):
        for rank in (4, 128):
            jobs.append({"m": images, "p": pixels * scale, "r": rank})
    values = np.array([[math.prod(job[letter] for letter in term) for job in jobs] for term in TERMS])
    chosen = [formula(rows[index]) for index in sorted(set((rows @ values).argmax(axis=0)))]
    return [one for index, one in enumerate(chosen) if one not in chosen[:index]]
