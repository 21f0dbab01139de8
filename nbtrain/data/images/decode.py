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
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_GREY_MAXIMUM = {"L;2": 3, "L;4": 15}  # by Pillow's raw mode


class PhotoError(Exception):
    """A picture that cannot be used. The message is written to follow the file's name."""


@dataclass(frozen=True)
class Decoded:
    """A picture as upright, opaque, 8-bit sRGB."""

    image: Image.Image
    """The pixels, possibly shrunk, but never below what was asked for."""
    size: tuple[int, int]
    """The upright size in the file."""
    alpha: Image.Image | None = None
    """Its alpha channel, if any part of it is transparent."""
    was_hdr: bool = False


def decode(data: bytes, resolution: int) -> Decoded:
    """Decode every pixel, keeping at least twice `resolution` on the short side. Raises `PhotoError`."""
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
    """Return whether a file's first bytes are those of a picture, whatever its name."""
    if len(start) < 16:
        return False
    for name in _formats():
        if name in ("BMP", "PPM"):  # their signatures are plain letters, which any text may start with
            continue
        _, accepts = Image.OPEN[name]
        if accepts and accepts(start[:16]):
            return True
    return False


def is_blank(image: Image.Image) -> bool:
    """Return whether the picture is one flat colour, as a safety filter or an overflow leaves it."""
    return bool(np.ptp(np.asarray(image), axis=(0, 1)).max() <= 2)


def _decode(data: bytes, min_side: int) -> Decoded:
    file = Image.open(io.BytesIO(data), formats=_formats())
    # Loading changes the size and clears the tiles, so both are read first.
    short_side, long_side = sorted(file.size)
    png_raw_mode = ""
    if file.format == "PNG":
        png_raw_mode = str(file.tile[0][3])
    file.draft(None, (min_side, min_side))
    file.load()
    if png_raw_mode and b"IEND" not in data:
        raise OSError("the end of the file is missing")

    image = _to_eight_bits(file, png_raw_mode)
    factor = min(image.size) // min_side
    if factor > 1:
        image = image.reduce(factor)
    alpha = None
    if image.mode in ("RGBA", "LA"):
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    coding = colour.coding_of(file, data)
    image = _to_srgb(image, file, coding)
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, BACKGROUND), alpha)

    transpose = _EXIF_TRANSPOSES.get(_orientation(file))
    if transpose is not None:
        image = image.transpose(transpose)
        if alpha:
            alpha = alpha.transpose(transpose)
    image.info.clear()
    size = (short_side, long_side)
    if image.width > image.height:
        size = (long_side, short_side)
    if alpha and np.asarray(alpha).min() >= 128:
        alpha = None
    return Decoded(image, size, alpha, coding.is_hdr)


def _to_eight_bits(image: Image.Image, png_raw_mode: str) -> Image.Image:
    """Return the picture as L, LA, RGB, RGBA, CMYK or LAB, with any transparent colour turned into alpha."""
    if image.mode.startswith(("I", "F")):
        return _deep_grey_to_eight_bits(image)
    # Pillow rescales these depths' pixels but not their transparent colour.
    transparent = image.info.get("transparency")
    if isinstance(transparent, tuple) and png_raw_mode.startswith("RGB;16"):
        image.info["transparency"] = tuple(value >> 8 for value in transparent)
    elif isinstance(transparent, int) and png_raw_mode in _PNG_GREY_MAXIMUM:
        white = _PNG_GREY_MAXIMUM[png_raw_mode]
        if transparent <= white:
            image.info["transparency"] = transparent * 255 // white

    if image.mode in ("CMYK", "LAB"):
        return image
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    if image.mode == mode:
        return image
    return image.convert(mode)


def _deep_grey_to_eight_bits(image: Image.Image) -> Image.Image:
    """Return a 16-bit, 32-bit or floating-point grey picture as L or LA."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        white = 65535
    else:
        # The file does not say what white is, so it is the smallest usual value that covers every pixel.
        brightest = values.max()
        white = next((usual for usual in (1, 255, 65535) if brightest <= usual), brightest)
    grey = Image.fromarray((values * np.float32(255 / white) + 0.5).clip(0, 255).astype(np.uint8))
    transparent = image.info.get("transparency")
    if transparent is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def _to_srgb(image: Image.Image, file: Image.Image, coding: colour.Coding) -> Image.Image:
    profile = file.info.get("icc_profile")
    if profile and not coding.is_hdr:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a broken or mismatched profile too
            return _transform(profile, image.mode).apply(image)
    elif not coding.is_srgb:
        return colour.to_srgb(image, coding)
    return image.convert("RGB")


def _why_unreadable(data: bytes) -> str:
    if data.startswith(b"8BPS\0\2"):
        return "a Photoshop file in the large format (PSB). Export it as PNG or TIFF"
    if data.startswith(b"8BPS"):
        bits = int.from_bytes(data[22:24])
        if bits in (16, 32):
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
    """Return the formats that this Pillow can open, after adding HEIF to them."""
    from pillow_heif import register_heif_opener

    register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _pillow_settings() -> Iterator[None]:
    """Apply our limits to Pillow while decoding. They are global, and other libraries change them."""
    max_pixels = Image.MAX_IMAGE_PIXELS
    loads_truncated = ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = max_pixels
        ImageFile.LOAD_TRUNCATED_IMAGES = loads_truncated
