"""Turn the bytes of any ordinary photo into upright, opaque, 8-bit sRGB."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from nbtrain.core.errors import summary
from nbtrain.data.images import colour

MAX_PIXELS = 300_000_000
BACKGROUND = (255, 255, 255)
SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".png",
        ".apng",
        ".webp",
        ".avif",
        ".heic",
        ".heif",
        ".hif",
        ".tif",
        ".tiff",
        ".bmp",
        ".gif",
        ".jp2",
        ".psd",
        ".ppm",
        ".pgm",
    ]
)
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PSD", "PPM")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PhotoError(Exception):
    """A picture that cannot be used. The message follows its file name."""


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    """Possibly shrunk, but never below what was asked for."""
    size: tuple[int, int]
    """The upright size in the file."""
    alpha: Image.Image | None = None
    """If any of it is transparent."""
    was_hdr: bool = False


def decode(data: bytes, resolution: int) -> Decoded:
    """Decode every pixel, keeping at least twice `resolution` on the short side."""
    if not data:
        raise PhotoError("the file is empty. Copy it again, or remove it")
    try:
        with _pillow_settings():
            return _decode(data, 2 * resolution)
    except UnidentifiedImageError:
        raise PhotoError(_why_unreadable(data)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PhotoError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down") from None
    except Exception as error:  # each decoder has its own ways to say so
        raise PhotoError(f"damaged or cut off ({summary(error)}). Copy it again, or remove it") from None


def is_picture(start: bytes) -> bool:
    """Whether a file's first bytes are those of a picture, whatever its name."""
    tests = [Image.OPEN[name][1] for name in _formats() if name not in ("BMP", "PPM")]  # whose marks are plain letters
    return len(start) >= 16 and any(test and test(start[:16]) for test in tests)


def is_blank(image: Image.Image) -> bool:
    """Whether the picture is one flat colour, as a filter or an overflow leaves it."""
    return bool(np.ptp(np.asarray(image), axis=(0, 1)).max() <= 2)


def _decode(data: bytes, keep: int) -> Decoded:
    file = Image.open(io.BytesIO(data), formats=_formats())
    long_side, short_side = max(file.size), min(file.size)
    stored_as = str(file.tile[0][3]) if file.format == "PNG" else ""
    file.draft(None, (keep, keep))
    file.load()
    if stored_as and b"IEND" not in data:
        raise OSError("the end of the file is missing")
    image = _to_eight_bits(file, stored_as)
    if (factor := min(image.size) // keep) > 1:
        image = image.reduce(factor)
    alpha = image.getchannel("A") if image.mode in ("RGBA", "LA") else None
    coding = colour.coding_of(file, data)
    image = _to_srgb(image.convert(image.mode[:-1]) if alpha else image, file, coding)
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, BACKGROUND), alpha)
    if (turn := _TURNS.get(_orientation(file))) is not None:
        image, alpha = image.transpose(turn), alpha and alpha.transpose(turn)
    image.info.clear()
    size = (long_side, short_side) if image.width > image.height else (short_side, long_side)
    return Decoded(image, size, alpha if alpha and np.asarray(alpha).min() < 128 else None, coding.is_hdr)


def _to_eight_bits(image: Image.Image, stored_as: str) -> Image.Image:
    """The picture as L, LA, RGB, RGBA, CMYK or LAB, with any transparent colour turned into alpha."""
    key = image.info.get("transparency")
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        white = (
            65535
            if image.mode.startswith("I;16")
            else next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
        )
        grey = Image.fromarray((values * np.float32(255 / white) + 0.5).clip(0, 255).astype(np.uint8))
        if key is not None:
            grey.putalpha(Image.fromarray(values != key))
        return grey
    # Pillow rescales these depths' pixels but not their transparent colour.
    if isinstance(key, tuple) and stored_as.startswith("RGB;16"):
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif isinstance(key, int) and (top := {"L;2": 3, "L;4": 15}.get(stored_as)) and key <= top:
        image.info["transparency"] = key * 255 // top
    if image.mode in ("CMYK", "LAB"):
        return image
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def _to_srgb(image: Image.Image, file: Image.Image, coding: colour.Coding) -> Image.Image:
    if (profile := file.info.get("icc_profile")) and not coding.is_hdr:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a broken or mismatched profile too
            return _transform(profile, image.mode).apply(image)
    elif not coding.is_srgb:
        return colour.to_srgb(image, coding)
    return image.convert("RGB")


def _why_unreadable(data: bytes) -> str:
    if data.startswith(b"8BPS\0\2"):
        return "a Photoshop file in the large format (PSB). Export it as PNG or TIFF"
    if data.startswith(b"8BPS") and (bits := int.from_bytes(data[22:24])) in (16, 32):
        return f"a {bits}-bit Photoshop file, and only 8-bit ones can be read. Export it as PNG or TIFF"
    return "not a picture that can be read. Export it again as JPEG or PNG, or remove it"


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(
        ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB"), mode, "RGB"
    )


def _orientation(file: Image.Image) -> int:
    # Read after loading: the TIFF and HEIF decoders turn the picture themselves, and then clear the tag.
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF does not spoil a photo
        return 1


@functools.cache
def _formats() -> tuple[str, ...]:
    from pillow_heif import register_heif_opener

    register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _pillow_settings() -> Iterator[None]:
    """Pillow's limits are global, and other libraries change them; ours hold only while we decode."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = MAX_PIXELS, False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before
