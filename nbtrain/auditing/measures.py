"""Define what is measured of each photo, and cache it by the photo's content."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nbtrain.core.files import cache_folder, digest, publishing

_VERSION = 1  # raise it when a measure changes
_LEAST_SIDE = 512


@dataclass(frozen=True)
class Measures:
    """One photo's measures. They take about 15 kB, and the vectors have a length of 1."""

    embedding: np.ndarray
    """DINOv2's class token, as in scoring."""
    layout: np.ndarray
    """A tiny grey thumbnail without its mean, which is the same for a lighter or a softer copy."""
    subject: np.ndarray
    """The mean of DINOv2's patches inside the subject."""
    background: np.ndarray
    """The mean of those outside it."""
    pose: np.ndarray
    """Which of DINOv2's patches lie where in the subject."""
    subject_share: float
    sharpness: float
    """How much steeper the subject's edges are than those of a blurred copy. 1 is not at all."""
    highlights: float
    """The brightness of the photo's brightest parts, from 0 to 255."""
    blown_share: float
    """The share of the subject that is pure white."""
    blockiness: float
    """How much larger the steps between JPEG's blocks are than those inside them. 1 is not at all."""

    def save(self, file: Path) -> None:
        """Write the measures to a file in the cache."""
        with publishing(file, durable=False) as scratch, scratch.open("wb") as stream:
            np.savez(stream, **vars(self))

    @classmethod
    def load(cls, file: Path) -> Self | None:
        """Return the measures in a file of the cache, or None if it is missing or damaged."""
        try:
            with np.load(file) as stored:
                return cls(**{name: stored[name][()] for name in stored.files})
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
            return None


def measured_side(resolution: int) -> int:
    """Return the size at which photos are judged. A blur that is gone at the training resolution does no harm."""
    return max(resolution, _LEAST_SIDE)


def cached_file(photo_digest: str, side: int) -> Path:
    """Return where the cache keeps a photo's measures."""
    return cache_folder() / "audit" / f"{digest(_VERSION, photo_digest, side)}.npz"
