"""A meter that records memory and FLOPs as formulas in batch size, picture size and rank.

The trace is run at sizes that are primes found in no weight's shape. Dividing a tensor's size by them then shows
how it grows, so one trace gives the figure for every size.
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

TERMS = ["m" * m + "p" * p + "r" * r for m, p, r in itertools.product(range(2), range(3), range(2))]
_TIMES_PIXELS = np.array([[sorted(term + "p") == sorted(product) for term in TERMS] for product in TERMS], dtype=float)


class Timeline(Meter):
    def __init__(self, batch: int, side_prime: int, latent_side: int, rank: int, joint: tuple[int, int] | None) -> None:
        """`joint` is the text's tokens and the latent pixels in a picture's token, where the two share a sequence."""
        super().__init__()
        self.joint, self.sequence = joint, joint[0] + latent_side**2 // joint[1] if joint else 0
        self.marks = {"m": (batch, batch), "p": (side_prime**2, latent_side**2), "r": (rank, rank)}
        self.changes: list[int] = [0]
        self.flops = np.zeros(len(TERMS))

    @property
    def now(self) -> int:
        return len(self.changes) - 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if flops := operator_flops(func, args, kwargs or {}, result):
            self.flops = self.flops + self.vector(flops)
        return result

    def change(self, size: int) -> None:
        self.changes.append(size)

    def vector(self, amount: int) -> np.ndarray:
        if self.joint and amount and amount % self.sequence == 0:
            each = self.vector(amount // self.sequence)
            return each * self.joint[0] + _TIMES_PIXELS @ each / self.joint[1]
        term, coefficient = "", float(amount)
        for letter, (prime, value) in self.marks.items():
            while amount and amount % prime == 0 and term + letter in TERMS:
                term, amount, coefficient = term + letter, amount // prime, coefficient / value
        return np.eye(len(TERMS))[TERMS.index(term)] * coefficient

    def history(self) -> np.ndarray:
        """Live bytes after each change, one row of coefficients for each."""
        vectors = {size: self.vector(size) for size in set(self.changes)}
        return np.cumsum([vectors[size] for size in self.changes], axis=0)


def unused_primes(dimensions: Iterable[int]) -> list[int]:
    sizes = set(dimensions)
    primes = (n for n in itertools.count(13) if all(n % d for d in range(2, n)))
    return list(itertools.islice((prime for prime in primes if all(size % prime for size in sizes if size)), 3))


def formula(vector: np.ndarray) -> Formula:
    return {term: float(f"{value:.5g}") for term, value in zip(TERMS, vector, strict=True) if abs(value) > 1e-3}


def highest(rows: np.ndarray, pixels: int) -> list[Formula]:
    """The rows that are the peak for some job: small or large, at low or high rank."""
    jobs = [
        {"m": m, "p": pixels * scale, "r": r} for m, scale in ((1, 0.25), (1, 1), (2, 1), (16, 1)) for r in (4, 128)
    ]
    values = np.array([[math.prod(job[letter] for letter in term) for job in jobs] for term in TERMS])
    chosen = [formula(rows[index]) for index in sorted(set((rows @ values).argmax(axis=0)))]
    return [one for index, one in enumerate(chosen) if one not in chosen[:index]]
