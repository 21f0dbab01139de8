"""Judge the practice model's pictures from their pixels, by template matching against the true drawings."""

from __future__ import annotations

import functools
import random
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from nbtrain.practice import world
from nbtrain.practice.world import Toy

_WIDTHS = range(26, 47, 2)
_MAX_ERROR = 40.0  # root mean square, of 255
_COLOUR_TOLERANCE = 20


def shows(image: Image.Image, toy: Toy) -> bool:
    """Return whether the image shows the toy.

    Some region must be close to the toy's drawing, closer to it than to any other marking or colour, and of its shape.
    """
    pixels = np.asarray(image.convert("RGB"), dtype=np.float32)
    error, width, top, left = min(_best_match(pixels, toy, width) for width in _WIDTHS)
    patch = pixels[top : top + width, left : left + width]
    found = np.zeros(pixels.shape[:2], dtype=bool)
    found[top : top + width, left : left + width] = _template(toy, width)[1]

    rivals = [replace(toy, marking=marking) for marking in world.MARKINGS]
    rivals += [replace(toy, colour=colour) for colour in world.COLOURS]
    rivals += [replace(toy, marking_colour=colour) for colour in world.COLOURS]
    closest = min(rivals, key=lambda rival: _best_match(patch, rival, width)[0])
    return error < _MAX_ERROR and closest == toy and _best_shape(pixels, toy, found) == toy.shape


def scene_of(image: Image.Image) -> str:
    """Return the name of the scene whose sky and ground are nearest to the image's."""
    return min(world.SCENES, key=lambda scene: float(np.abs(_edges(image) - _typical_edges(scene)).mean()))


@functools.cache
def _template(toy: Toy, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the toy's drawing at this width, and a mask of its opaque pixels."""
    figure = np.asarray(world.sprite(toy, width * world.OVERSAMPLE).reduce(world.OVERSAMPLE), dtype=np.float32)
    return figure[..., :3], (figure[..., 3] == 255).astype(np.float32)


def _best_match(pixels: np.ndarray, toy: Toy, width: int) -> tuple[float, int, int, int]:
    """Return the error, width, top and left of the position at which the toy's drawing fits best."""
    colours, inside = _template(toy, width)
    # The masked squared error at every position, as pixels² - 2 pixels·colours + colours².
    squares = np.einsum("yxhw,hw->yx", sliding_window_view((pixels**2).sum(-1), (width, width)), inside)
    products = np.einsum(
        "cyxhw,chw->yx",
        sliding_window_view(pixels.transpose(2, 0, 1).copy(), (width, width), (1, 2)),
        colours.transpose(2, 0, 1).copy() * inside,
    )
    errors = (squares - 2 * products + ((colours**2).sum(-1) * inside).sum()) / (3 * inside.sum())
    top, left = np.unravel_index(errors.argmin(), errors.shape)
    return float(np.sqrt(max(0, errors[top, left]))), width, int(top), int(left)


def _best_shape(pixels: np.ndarray, toy: Toy, found: np.ndarray) -> str:
    """Return the shape that best covers the `found` region and the pixels of the toy's colour.

    Matching the drawing is not enough, since a ball also fits inside a box.
    """
    shades = np.array(world.COLOURS[toy.colour]) * np.linspace(0.65, 1.1, 6)[:, None]
    distance_to_a_shade = np.abs(pixels[..., None, :] - shades).max(-1).min(-1)
    covered = found | (distance_to_a_shade < _COLOUR_TOLERANCE)
    votes = np.where(covered, 1, -1).astype(np.float32)

    def fit(shape: str, width: int) -> float:
        inside = _template(replace(toy, shape=shape), width)[1]
        return float(np.einsum("yxhw,hw->yx", sliding_window_view(votes, inside.shape), inside).max())

    return max(world.SHAPES, key=lambda shape: max(fit(shape, width) for width in _WIDTHS))


def _edges(image: Image.Image) -> np.ndarray:
    """Return the median colours of the top rows and of the bottom rows."""
    pixels = np.asarray(image.convert("RGB"), dtype=np.float32)
    return np.array([np.median(rows.reshape(-1, 3), axis=0) for rows in (pixels[:3], pixels[-2:])])


@functools.cache
def _typical_edges(scene: str) -> np.ndarray:
    examples = [world.draw(world.SUBJECTS[0], scene, random.Random(seed)) for seed in range(8)]
    return np.asarray(np.mean([_edges(example) for example in examples], axis=0))
