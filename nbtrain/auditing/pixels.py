"""Measure a photo's sharpness, exposure and compression from its pixels."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageFilter

_REBLUR_RADIUS = 1.5
_STRONGEST_EDGES = 0.005  # the share of the subject's pixels whose gradients count
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
_WHITE = 248
_BLOCK = 8
_LAYOUT_SIDE = 16


def shrunk(image: Image.Image, side: int) -> Image.Image:
    """Return the image with at most the area of a square of that side."""
    scale = side / (image.width * image.height) ** 0.5
    if scale >= 1:
        return image
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.LANCZOS)


def sharpness(image: Image.Image, subject: np.ndarray) -> float:
    """Return how much the subject's strongest edges lose by being blurred, in the direction where that is least.

    A blurred photo has little left to lose, and a shaken one has little in the direction of the shake. The background
    does not count, since it is often soft on purpose.
    """
    grey = image.convert("L")
    pixels = np.asarray(grey, np.float32)
    blurred = np.asarray(grey.filter(ImageFilter.GaussianBlur(_REBLUR_RADIUS)), np.float32)
    # `np.roll` brings the opposite border alongside, which is no edge.
    inside = np.pad(subject[1:-1, 1:-1], 1)
    if min(image.size) < _BLOCK or not inside.any():
        return np.inf
    ratios = []
    for direction in _DIRECTIONS:
        before = _strongest(np.abs(pixels - np.roll(pixels, direction, (0, 1)))[inside])
        after = _strongest(np.abs(blurred - np.roll(blurred, direction, (0, 1)))[inside])
        ratios.append(before / max(after, 1))
    return min(ratios)


def highlights(image: Image.Image) -> float:
    """Return the brightness that only a hundredth of the photo exceeds. A black cat in a lit room is not dark."""
    return float(np.quantile(np.asarray(image).max(axis=2), 0.99))


def blown_share(image: Image.Image, subject: np.ndarray) -> float:
    """Return the share of the subject that is pure white. A white backdrop does not count."""
    return float((np.asarray(image.convert("L"))[subject] >= _WHITE).mean())


def blockiness(image: Image.Image) -> float:
    """Return the usual step at the borders of JPEG's blocks over that elsewhere. It needs the file's own pixels."""
    pixels = np.asarray(image.convert("L"), np.int16)
    if min(image.size) < 4 * _BLOCK:
        return 1.0
    ratios = []
    for lines in (pixels, pixels.T):
        steps = np.abs(np.diff(lines, axis=0)).mean(axis=1)
        # A photo that was turned or cropped has its blocks at another offset.
        by_offset = [np.median(steps[offset::_BLOCK]) for offset in range(_BLOCK)]
        # Half a grey level is added to both, since smaller steps cannot be seen.
        ratios.append((max(by_offset) + 0.5) / (np.median(by_offset) + 0.5))
    return float(min(ratios))


def layout(image: Image.Image) -> np.ndarray:
    """Return a tiny grey thumbnail without its mean, as a vector of length 1."""
    thumbnail = image.convert("L").resize((_LAYOUT_SIDE, _LAYOUT_SIDE), Image.Resampling.BOX)
    values = np.asarray(thumbnail, np.float32).flatten()
    values -= values.mean()
    return values / max(float(np.linalg.norm(values)), 1)


def _strongest(gradients: np.ndarray) -> float:
    count = max(1, int(_STRONGEST_EDGES * len(gradients)))
    return float(np.partition(gradients, -count)[-count:].mean())
