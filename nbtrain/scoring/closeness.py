"""Scores for a run that learned from pairs: how close each step's results come to the truth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

_LEAST_SQUARED_ERROR = 1 / 12  # that of rounding to whole values


@dataclass(frozen=True)
class Closeness:
    columns: ClassVar[tuple[str, ...]] = ("PSNR, dB", "gain over the source")

    step: int
    """0 for the sources themselves."""
    psnr: float
    score: float
    """The mean gain in PSNR over the source."""
    error: float
    """The standard error of `score`."""

    def cells(self) -> list[str]:
        return [f"{self.psnr:.2f}", f"{self.score:+.2f} ± {self.error:.2f}"]


def psnr(picture: Image.Image, truth: Image.Image) -> float:
    gaps = np.asarray(picture.convert("RGB"), np.float32) - np.asarray(truth.convert("RGB"), np.float32)
    return float(10 * np.log10(255**2 / max(np.square(gaps).mean(), _LEAST_SQUARED_ERROR)))


def rate(
    step: int, results: Sequence[Image.Image], sources: Sequence[Image.Image], truths: Sequence[Image.Image]
) -> Closeness:
    own, before = (np.array([psnr(*pair) for pair in zip(side, truths, strict=True)]) for side in (results, sources))
    gains = own - before
    error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else 0.0
    return Closeness(step, float(own.mean()), float(gains.mean()), float(error))
