import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile
from support.helpers import COLOURS, corner_colours, encoded, quadrants

from nbtrain.data.images.decode import PhotoError, decode

GREYS = [30, 90, 160, 230]
WHITE = (255, 255, 255)
STORED_AS = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def assert_shows(data, colours=COLOURS, tolerance=12):
    image = decode(data, 64).image
    assert image.mode == "RGB"
    assert np.abs(corner_colours(image) - np.array(colours).reshape(4, -1)).max() <= tolerance


def blocks(values, dtype):
    return np.array(values, dtype).reshape(2, 2, -1).repeat(16, 0).repeat(16, 1).squeeze()


def png(width, height, depth, colour_type, rows, transparent=b""):
    """For the depths that Pillow reads but cannot write."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows), 1))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + (chunk(b"tRNS", transparent) if transparent else b"")
        + pixels
        + chunk(b"IEND", b"")
    )


def linear_profile(grey=False):
    """sRGB's primaries with a gamma of 1."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    curve = profile.index(b"para")
    profile[curve + 8 : curve + 16] = struct.pack(">HHI", 0, 0, 0x10000)
    if grey:
        profile[16:20] = b"GRAY"
    return bytes(profile).replace(b"rTRC", b"kTRC" if grey else b"rTRC")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "MPO", "JPEG2000"])
def test_formats(kind):
    assert_shows(encoded(quadrants(), kind))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_every_orientation_comes_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.ascontiguousarray(STORED_AS[orientation](np.array(quadrants(size=(128, 64))))))
    data = encoded(stored, kind, exif=exif.tobytes())
    assert_shows(data)
    assert decode(data, 16).size == (128, 64)


def test_damaged_exif_and_profile_are_ignored():
    assert_shows(encoded(quadrants(), "JPEG", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense"))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_alpha_goes_onto_white(kind):
    cut_out = quadrants([(*COLOURS[0], 255), (*COLOURS[1], 255), (0, 0, 0, 128), (0, 0, 255, 0)], (400, 400))
    assert_shows(encoded(cut_out, kind), [*COLOURS[:2], (127, 127, 127), WHITE])


def test_every_other_form_of_transparency():
    palette = Image.fromarray(blocks([0, 1, 2, 3], np.uint8)).convert("P")
    palette.putpalette([value for colour in COLOURS for value in colour])
    for data in (
        encoded(palette, transparency=3),
        encoded(palette, transparency=bytes([255, 255, 255, 0])),
        encoded(palette, "GIF", transparency=3),
        encoded(quadrants(), transparency=COLOURS[3]),
        png(
            32,
            32,
            16,
            2,
            [row.tobytes() for row in blocks(np.array(COLOURS) * 257, ">u2")],
            (np.array(COLOURS[3]) * 257).astype(">u2").tobytes(),
        ),
    ):
        assert_shows(data, [*COLOURS[:3], WHITE])
    for data in (
        encoded(Image.fromarray(blocks([(30, 255), (90, 255), (160, 255), (0, 0)], np.uint8))),
        encoded(Image.fromarray(blocks(GREYS, np.uint8)), transparency=230),
        encoded(Image.fromarray(blocks(GREYS, np.uint16) * 257), transparency=230 * 257),
    ):
        assert_shows(data, [30, 90, 160, 255])
    assert_shows(png(4, 4, 2, 0, [b"\x05", b"\x05", b"\xaf", b"\xaf"], b"\0\1"), [0, 255, 170, 255])


def test_deep_pictures_are_rescaled_and_not_clipped():
    sixteen = blocks(GREYS, np.uint16) * 257
    for data in (
        encoded(Image.fromarray(sixteen)),
        encoded(Image.fromarray(sixteen), "TIFF"),
        encoded(Image.fromarray(sixteen.astype(">u2")), "TIFF"),
        encoded(Image.fromarray(sixteen.astype(np.int32)), "TIFF"),
        encoded(Image.fromarray(sixteen.astype(np.float32) / 65535), "TIFF"),
        encoded(Image.fromarray(sixteen), "HEIF"),
    ):
        assert_shows(data, GREYS, 3)
    assert_shows(encoded(Image.fromarray(blocks([0, 1, 1, 0], bool))), [0, 255, 255, 0], 0)


def test_colour_modes():
    assert_shows(encoded(quadrants().convert("CMYK"), "JPEG"))
    assert_shows(encoded(quadrants().convert("CMYK"), "TIFF"))
    assert_shows(encoded(quadrants().convert("LAB"), "TIFF"))
    assert_shows(encoded(Image.fromarray(blocks(GREYS, np.uint8)), "JPEG"), GREYS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_a_colour_profile_is_applied(kind):
    expected = 255 * (1.055 * (np.array(COLOURS) / 255) ** (1 / 2.4) - 0.055)
    assert_shows(encoded(quadrants(), kind, icc_profile=linear_profile()), expected)


def test_a_grey_profile_is_applied():
    data = encoded(Image.fromarray(blocks(GREYS, np.uint8)), icc_profile=linear_profile(grey=True))
    assert_shows(data, 255 * (1.055 * (np.array(GREYS) / 255) ** (1 / 2.4) - 0.055), 3)


def test_display_p3_without_a_profile():
    # sRGB's pure red is (234, 51, 35) in Display P3.
    data = encoded(
        quadrants([(234, 51, 35)] * 4),
        "HEIF",
        quality=-1,
        chroma=444,
        color_primaries=12,
        transfer_characteristics=13,
        matrix_coefficients=6,
        full_range_flag=1,
    )
    assert_shows(data, [(255, 0, 0)] * 4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
def test_a_cut_off_file_is_refused_whatever_others_told_pillow(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (128, 128, 3), dtype=np.uint8))
    data = encoded(noise, kind)
    with pytest.raises(PhotoError):
        decode(data[: len(data) * 3 // 4], 16)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_200_megapixel_photo_is_read_and_a_larger_claim_is_refused():
    decoded = decode(encoded(Image.new("L", (16320, 12240), 90), "JPEG"), 512)
    assert decoded.size == (16320, 12240)
    assert min(decoded.image.size) >= 1024
    with pytest.raises(PhotoError, match="300 megapixels"):
        decode(png(20000, 20000, 8, 0, [b""]), 512)
