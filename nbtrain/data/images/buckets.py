"""Choose each photo's training size, and crop it to that."""

from __future__ import annotations

import functools
import math

from PIL import Image, ImageOps

Size = tuple[int, int]
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of a picture's sides."""
WIDEST = 2.5


@functools.cache
def buckets(resolution: int, multiple: int = 8) -> list[Size]:
    """Sizes of at most the square's area, so that a plan for the square holds for them all."""
    step = min(64, max(multiple, 2 ** int(math.log2(resolution // 8))))
    sizes = [(resolution, resolution)]
    for short in range((resolution - 1) // step * step, 0, -step):
        long = resolution**2 // short // step * step
        if short < long <= WIDEST * short:
            sizes += [(long, short), (short, long)]
    return sizes


def nearest_bucket(size: Size, resolution: int, multiple: int = 8) -> Size:
    return min(
        buckets(resolution, multiple), key=lambda bucket: abs(math.log(size[0] * bucket[1] / (size[1] * bucket[0])))
    )


def inside(image: Image.Image, box: Box | None) -> Image.Image:
    if box is None:
        return image
    left, top, right, bottom = (round(share * side) for share, side in zip(box, image.size * 2, strict=True))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def crop(image: Image.Image, bucket: Size, box: Box | None = None) -> Image.Image:
    return ImageOps.fit(inside(image, box), bucket, Image.Resampling.LANCZOS)


def same_crop(image: Image.Image, size: Size, bucket: Size, box: Box | None = None) -> Image.Image:
    """Of a picture at another scale, the part that `crop` takes of one of `size`, to a fraction of a pixel."""
    left, top, right, bottom = (share * side for share, side in zip(box or (0, 0, 1, 1), image.size * 2, strict=True))
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    across, down = (max(0, 1 - kept / (side * scale)) / 2 for kept, side in zip(bucket, size, strict=True))
    across, down = across * (right - left), down * (bottom - top)
    return image.resize(bucket, Image.Resampling.LANCZOS, (left + across, top + down, right - across, bottom - down))


def crop_corner(size: Size, bucket: Size) -> Size:
    """The top and left of the centred crop, in pixels of the scaled photo."""
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    return round((size[1] * scale - bucket[1]) / 2), round((size[0] * scale - bucket[0]) / 2)
