"""Masks: which file says where a photo's subject is, and the crop that follows from it."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, digest
from nbtrain.data.images import decode
from nbtrain.data.images.buckets import Box, Size
from nbtrain.data.layouts import roles
from nbtrain.data.layouts.names import Namesakes
from nbtrain.data.layouts.trees import Tree

SMALL_SUBJECT = 0.15
"""Of the frame."""
_MARGIN = 1.3
_MOST_ENLARGEMENT = 2
_VERSION = 1  # raise it when automatic masks change


def auto_mask_file(photo_digest: str) -> Path:
    return cache_folder() / "masks" / f"{digest(_VERSION, photo_digest)}.png"


def in_folder(tree: Tree, place: str) -> Namesakes:
    pictures = [name for name in roles.in_order(tree) if roles.is_picture(tree, name)]
    if not pictures:
        raise UserError(f"There are no masks in {place}. Put a picture there for each photo, under the photo's name.")
    return Namesakes({name: roles.masked_stem(name) for name in pictures})


def weights(decoded: decode.Decoded) -> Image.Image:
    """A mask's transparency if it has any, and else its brightness."""
    if decoded.alpha:
        return decoded.alpha
    pixels = np.asarray(decoded.image)
    values, is_coloured = pixels.max(axis=2), np.ptp(pixels, axis=2).max() > 32
    if is_coloured or values.max() == 1:  # a segmenter's labels
        return Image.fromarray(values > values.max() // 2).convert("L")
    return Image.fromarray(values)


def box_around(mask: Image.Image, size: Size, bucket: Size) -> Box | None:
    """A frame of the bucket's shape around the subject. None if the usual crop is as good."""
    found = mask.point(lambda value: 255 * (value > 127)).getbbox()
    if found is None:
        return None
    sides, shape = np.array(size), np.array(bucket)
    first, last = np.reshape(found, (2, 2)) / mask.size * sides
    largest = (sides / shape).min()
    scale = min(largest, max(((last - first) * _MARGIN / shape).max(), 1 / _MOST_ENLARGEMENT))
    is_in_the_middle = (np.maximum(sides / 2 - first, last - sides / 2) <= largest * shape / 2 + 1).all()
    if scale > 0.9 * largest and is_in_the_middle:
        return None
    corner = ((first + last - scale * shape) / 2).clip(0, sides - scale * shape)
    left, top, right, bottom = np.concatenate([corner / sides, (corner + scale * shape) / sides]).round(4).tolist()
    return left, top, right, bottom


def shown_over(crop: Image.Image, mask: Image.Image) -> Image.Image:
    """The crop, with what lies outside the mask dimmed and tinted."""
    outside = Image.blend(crop, Image.new("RGB", crop.size, (90, 0, 110)), 0.65)
    return Image.composite(crop, outside, mask.resize(crop.size))
