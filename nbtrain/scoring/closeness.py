"""Score a run that learned from pairs, by how close each step's results come to the target images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

_MIN_SQUARED_ERROR = 1 / 12  # the error of rounding to integers, which keeps the PSNR of equal pictures finite


@dataclass(frozen=True)
class Closeness:
    """One step's row in the table of scores of a run with pairs."""

    columns: ClassVar[tuple[str, ...]] = ("PSNR, dB", "gain over the source")

    step: int
    """The training step, or 0 for the row of the unchanged sources."""
    psnr: float
    score: float
    """The mean gain in PSNR over the source."""
    error: float | None
    """The standard error of `score`. One pair gives none."""

    def cells(self) -> list[str]:
        """Return the row's text under each of `columns`."""
        gain = f"{self.score:+.2f}"
        if self.error is not None:
            gain += f" ± {self.error:.2f}"
        return [f"{self.psnr:.2f}", gain]


def psnr(picture: Image.Image, truth: Image.Image) -> float:
    """Return the peak signal-to-noise ratio between a picture and its target, in dB."""
    differences = np.asarray(picture.convert("RGB"), np.float32) - np.asarray(truth.convert("RGB"), np.float32)
    return float(10 * np.log10(255**2 / max(np.square(differences).mean(), _MIN_SQUARED_ERROR)))


def rate(
    step: int, results: Sequence[Image.Image], sources: Sequence[Image.Image], truths: Sequence[Image.Image]
) -> Closeness:
    """Return one step's scores: the PSNR of its results, and how much that improves on the sources' own."""
    result_psnrs = np.array([psnr(result, truth) for result, truth in zip(results, truths, strict=True)])
    source_psnrs = np.array([psnr(source, truth) for source, truth in zip(sources, truths, strict=True)])
    gains = result_psnrs - source_psnrs
    error = None
    if len(gains) > 1:
        error = float(gains.std(ddof=1) / len(gains) ** 0.5)
    return Closeness(step, float(result_psnrs.mean()), float(gains.mean()), error)
