"""Read the picture that a user gives a trained model to edit or restore, and choose the result's size."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location
from nbtrain.data.images import decode
from nbtrain.data.images.buckets import Size

Picture = Image.Image | bytes | str | os.PathLike[str]
Sources = Picture | Sequence[Picture]
_KEPT_SIDE = 2048
_MIN_SIDE = 16


def read_source(source: Picture, argument: str = "source") -> decode.Decoded:
    """Decode a PIL image, bytes or a file as a photo is decoded: upright, opaque and in sRGB.

    `argument` is what an error calls it.
    """
    name = argument
    try:
        if isinstance(source, Image.Image):
            data = _as_file(source)
        elif isinstance(source, bytes):
            data = source
        elif isinstance(source, str | os.PathLike):
            refuse_tokens({argument: source})
            name = clean_location(source)
            data = Path(name).read_bytes()
        else:
            raise UserError(
                f"{argument} is a {type(source).__name__}. Give one picture: a PIL image, or a file's path.",
                code="source_is_no_picture",
            )
        return decode.decode(data, _KEPT_SIDE // 2)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"{name} cannot be read ({reason}). Give a picture's file as {argument}.", code="unreadable_source"
        ) from None
    except decode.PhotoError as error:
        raise UserError(f"{name}: {error}. Give another picture as the {argument}.") from None


def result_size(source: Size, side: int, multiple: int, most_scale: float | None) -> Size:
    """Return the source's shape at the area of a square of that `side`, but enlarged by `most_scale` at most."""
    scale = side / math.sqrt(source[0] * source[1])
    if most_scale:
        scale = min(scale, most_scale)
    width, height = (max(_MIN_SIDE, round(length * scale / multiple) * multiple) for length in source)
    return width, height


def size_remark(source: Size, result: Size, scale: float | None) -> str:
    """Return a notice if the result is much smaller than the source times `scale`, and otherwise an empty text."""
    width, height = (round(side * (scale or 1)) for side in source)
    expected_area = width * height
    result_area = result[0] * result[1]
    if expected_area <= 1.3 * result_area:
        return ""
    side = round(math.sqrt(min(expected_area, 4 * result_area)) / 16) * 16
    return f"The result is {result[0]}x{result[1]}, the area that was trained at. size={side} draws it larger."


def _as_file(image: Image.Image) -> bytes:
    """Encode an image without loss, keeping its orientation and its colour profile."""
    kind = "PNG"
    if image.mode in ("CMYK", "F", "I", "LAB", "YCbCr"):  # which PNG cannot hold
        kind = "TIFF"
    file = io.BytesIO()
    image.save(file, kind, exif=image.getexif(), icc_profile=image.info.get("icc_profile"))
    return file.getvalue()
