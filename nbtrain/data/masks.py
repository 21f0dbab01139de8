"""Find and read the masks that mark a photo's subject, and work out a crop around that subject."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, digest
from nbtrain.data.images import decode
from nbtrain.data.images.buckets import Box, Size
from nbtrain.data.layouts import roles
from nbtrain.data.layouts.names import StemIndex
from nbtrain.data.layouts.trees import Tree

SMALL_SUBJECT = 0.15
"""A subject that fills less than this share of the frame gets a warning."""
_MARGIN = 1.3
_MAX_ENLARGEMENT = 2
_VERSION = 1  # raise it when automatic masks change


def auto_mask_file(photo_digest: str) -> Path:
    """Return where the cache keeps the mask that a model finds for a photo."""
    return cache_folder() / "masks" / f"{digest(_VERSION, photo_digest)}.png"


def in_folder(tree: Tree, place: str) -> StemIndex:
    """Index a folder of masks by their photos' stems. Raises `UserError` if it has none."""
    pictures = [name for name in roles.in_order(tree) if roles.is_picture(tree, name)]
    if not pictures:
        raise UserError(f"There are no masks in {place}. Put a picture there for each photo, under the photo's name.")
    return StemIndex({name: roles.masked_stem(name) for name in pictures})


def weights(decoded: decode.Decoded) -> Image.Image:
    """Return a mask as a grey picture of loss weights: its alpha channel if it has one, and else its brightness."""
    if decoded.alpha:
        return decoded.alpha
    pixels = np.asarray(decoded.image)
    values = pixels.max(axis=2)
    is_coloured = np.ptp(pixels, axis=2).max() > 32
    if is_coloured or values.max() == 1:  # a segmenter's labels
        return Image.fromarray(values > values.max() // 2).convert("L")
    return Image.fromarray(values)


def box_around(mask: Image.Image, size: Size, bucket: Size) -> Box | None:
    """Return a box of the bucket's shape around the subject, or None if the usual centre crop is as good."""
    bounds = mask.point(lambda value: 255 * (value > 127)).getbbox()
    if bounds is None:
        return None
    # Each array is an (x, y) pair in the photo's pixels, and a scale is the box's size over the bucket's.
    photo_size = np.array(size)
    bucket_size = np.array(bucket)
    subject_start, subject_end = np.reshape(bounds, (2, 2)) / mask.size * photo_size
    centre_crop_scale = (photo_size / bucket_size).min()
    subject_scale = ((subject_end - subject_start) * _MARGIN / bucket_size).max()
    scale = min(centre_crop_scale, max(subject_scale, 1 / _MAX_ENLARGEMENT))

    reach_from_centre = np.maximum(photo_size / 2 - subject_start, subject_end - photo_size / 2)
    fits_centre_crop = (reach_from_centre <= centre_crop_scale * bucket_size / 2 + 1).all()
    if scale > 0.9 * centre_crop_scale and fits_centre_crop:
        return None

    box_size = scale * bucket_size
    box_start = ((subject_start + subject_end - box_size) / 2).clip(0, photo_size - box_size)
    left, top = (box_start / photo_size).round(4).tolist()
    right, bottom = ((box_start + box_size) / photo_size).round(4).tolist()
    return left, top, right, bottom


def shown_over(crop: Image.Image, mask: Image.Image) -> Image.Image:
    """Return the crop with what lies outside the mask dimmed and tinted."""
    outside = Image.blend(crop, Image.new("RGB", crop.size, (90, 0, 110)), 0.65)
    return Image.composite(crop, outside, mask.resize(crop.size))
