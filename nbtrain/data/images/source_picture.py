"""The picture that a user hands over to be edited or restored."""

from __future__ import annotations

import io
import math
import os
from pathlib import Path

from PIL import Image

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location
from nbtrain.data.images import decode
from nbtrain.data.images.buckets import Size

Picture = Image.Image | bytes | str | os.PathLike[str]
_KEPT_SIDE, _LEAST_SIDE = 2048, 16


def read_source(source: Picture) -> decode.Decoded:
    """As a photo is read: upright, opaque and in sRGB."""
    name = "source"
    try:
        if isinstance(source, Image.Image):
            data = _as_file(source)
        elif isinstance(source, bytes):
            data = source
        elif isinstance(source, str | os.PathLike):
            refuse_tokens({"source": source})
            name = clean_location(source)
            data = Path(name).read_bytes()
        else:
            raise UserError(f"source is a {type(source).__name__}. Give one picture: a PIL image, or a file's path.")
        return decode.decode(data, _KEPT_SIDE // 2)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{name} cannot be read ({reason}). Give a picture's file as source.") from None
    except decode.PhotoError as error:
        raise UserError(f"{name}: {error}.") from None


def result_size(source: Size, side: int, multiple: int, most_scale: float | None) -> Size:
    """The source's shape, at the area of a square of that side, or enlarged by `most_scale` if that is less."""
    scale = min(side / math.sqrt(source[0] * source[1]), most_scale or math.inf)
    width, height = (max(_LEAST_SIDE, round(length * scale / multiple) * multiple) for length in source)
    return width, height


def size_remark(source: Size, result: Size, scale: float | None) -> str:
    """Empty unless the result is smaller than the user would expect."""
    width, height = (round(side * (scale or 1)) for side in source)
    if width * height <= 1.3 * result[0] * result[1]:
        return ""
    side = round(math.sqrt(min(width * height, 4 * result[0] * result[1])) / 16) * 16
    return f"The result is {result[0]}x{result[1]}, the area that was trained at. size={side} draws it larger."


def _as_file(image: Image.Image) -> bytes:
    file, kind = io.BytesIO(), "TIFF" if image.mode in ("CMYK", "F", "I", "LAB", "YCbCr") else "PNG"
    image.save(file, kind, exif=image.getexif(), icc_profile=image.info.get("icc_profile"))
    return file.getvalue()
