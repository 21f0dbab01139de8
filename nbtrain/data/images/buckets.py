"""Choose each photo's aspect-ratio bucket, which is its size in training, and crop it to that."""

from __future__ import annotations

import functools
import math

from PIL import Image, ImageOps

Size = tuple[int, int]
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of a picture's sides."""
MAX_ASPECT_RATIO = 2.5


@functools.cache
def buckets(resolution: int, multiple: int = 8) -> list[Size]:
    """Return the training sizes. None has more area than the square, so a memory plan for that holds for them all."""
    step = min(64, max(multiple, 2 ** int(math.log2(resolution // 8))))
    sizes = [(resolution, resolution)]
    for short in range((resolution - 1) // step * step, 0, -step):
        long = resolution**2 // short // step * step
        if short < long <= MAX_ASPECT_RATIO * short:
            sizes += [(long, short), (short, long)]
    return sizes


def nearest_bucket(size: Size, resolution: int, multiple: int = 8) -> Size:
    """Return the bucket whose aspect ratio is closest to that of `size`."""
    width, height = size

    def distance(bucket: Size) -> float:
        return abs(math.log(width * bucket[1] / (height * bucket[0])))

    return min(buckets(resolution, multiple), key=distance)


def inside(image: Image.Image, box: Box | None) -> Image.Image:
    """Return the part of a picture that lies in the box, which is at least one pixel. Without a box it is all."""
    if box is None:
        return image
    left, top, right, bottom = map(round, _in_pixels(box, image))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def crop(image: Image.Image, bucket: Size, box: Box | None = None) -> Image.Image:
    """Scale a picture, or the part in the box, to cover the bucket, and return its centre at the bucket's size."""
    return ImageOps.fit(inside(image, box), bucket, Image.Resampling.LANCZOS)


def same_crop(image: Image.Image, size: Size, bucket: Size, box: Box | None = None) -> Image.Image:
    """Return the part that `crop` takes of a picture of `size`, from an `image` of that shape at another scale.

    The edges are not rounded to pixels, since that would shift a small source against its target.
    """
    left, top, right, bottom = _in_pixels(box or (0, 0, 1, 1), image)
    scale = _scale_to_cover(size, bucket)
    margin_x = max(0, 1 - bucket[0] / (size[0] * scale)) / 2 * (right - left)
    margin_y = max(0, 1 - bucket[1] / (size[1] * scale)) / 2 * (bottom - top)
    part = (left + margin_x, top + margin_y, right - margin_x, bottom - margin_y)
    return image.resize(bucket, Image.Resampling.LANCZOS, part)


def crop_corner(size: Size, bucket: Size) -> Size:
    """Return the top and left of the centred crop, in pixels of the scaled photo."""
    scale = _scale_to_cover(size, bucket)
    top = round((size[1] * scale - bucket[1]) / 2)
    left = round((size[0] * scale - bucket[0]) / 2)
    return top, left


def _in_pixels(box: Box, image: Image.Image) -> tuple[float, float, float, float]:
    left, top, right, bottom = box
    return left * image.width, top * image.height, right * image.width, bottom * image.height


def _scale_to_cover(size: Size, bucket: Size) -> float:
    return max(bucket[0] / size[0], bucket[1] / size[1])
