"""Convert wide-gamut and HDR pictures to sRGB, where a file states its colours by CICP codes and not by a profile."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
from PIL import Image

# Linear light to linear sRGB, by the code for the primaries: BT.2020 and Display P3.
_PRIMARIES = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
# The codes of the two HDR transfer curves.
_PQ = 16
_HLG = 18
_PAPER_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_KNEE = 0.6  # of paper white: all below stays as it is
_HEAD_BYTES = 2**16
# Each pattern captures the byte for the primaries and that for the transfer curve: 9 and 16 in b"cICP\x09\x10".
_CODES_IN_FILE = {
    "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL),
    "PNG": re.compile(rb"\0{3}\x04cICP(.)(.)", re.DOTALL),
}
_CODES_IN_PROFILE = re.compile(rb"cicp\0{4}(.)(.)", re.DOTALL)


@dataclass(frozen=True)
class Coding:
    """A picture's colour primaries and transfer curve, as codes of ITU-T H.273. The defaults mean sRGB."""

    primaries: int = 1
    transfer: int = 13

    @property
    def is_hdr(self) -> bool:
        """Return whether the transfer curve is PQ or HLG."""
        return self.transfer in (_PQ, _HLG)

    @property
    def is_srgb(self) -> bool:
        """Return whether the pixels can be used without conversion."""
        return not self.is_hdr and self.primaries not in _PRIMARIES


def coding_of(file: Image.Image, data: bytes) -> Coding:
    """Return the colour codes of an opened file, whose bytes are `data`. Pillow itself reads them only for HEIF."""
    stated = file.info.get("nclx_profile")
    if stated:
        return Coding(stated.get("color_primaries", 1), stated.get("transfer_characteristics", 13))
    codes = None
    if file.format in _CODES_IN_FILE:
        codes = _CODES_IN_FILE[file.format].search(data[:_HEAD_BYTES])
    if not codes:
        codes = _CODES_IN_PROFILE.search(file.info.get("icc_profile") or b"")
    if not codes:
        return Coding()
    return Coding(primaries=ord(codes[1]), transfer=ord(codes[2]))


def to_srgb(image: Image.Image, coding: Coding) -> Image.Image:
    """Return the picture in 8-bit sRGB, tone-mapped if it is HDR."""
    linear = _to_linear(np.asarray(image.convert("RGB"), dtype=np.float32) / 255, coding.transfer)
    if coding.primaries in _PRIMARIES:
        linear = linear @ np.array(_PRIMARIES[coding.primaries], dtype=np.float32).T
    if coding.is_hdr:
        linear = _tone_mapped(linear.clip(0))
    linear = linear.clip(0, 1)
    coded = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray((coded * 255 + 0.5).astype(np.uint8))


def _to_linear(coded: np.ndarray, transfer: int) -> np.ndarray:
    """Return linear light, with paper white at 1. The HDR curves are those of ITU-R BT.2100."""
    if transfer == _PQ:
        power = coded ** (1 / 78.84375)
        share = ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return share * (10_000 / _PAPER_WHITE_NITS)
    if transfer == _HLG:
        scene = np.where(coded <= 0.5, coded**2 / 3, (np.exp((coded - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        luminance = scene @ np.array([0.2627, 0.678, 0.0593], dtype=np.float32)
        return scene * luminance[..., None] ** 0.2 * (_HLG_PEAK_NITS / _PAPER_WHITE_NITS)
    return np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)


def _tone_mapped(linear: np.ndarray) -> np.ndarray:
    """Compress the highlights toward white. All channels are scaled alike, which keeps the hue."""
    peak = linear.max(axis=-1, keepdims=True).clip(_KNEE)
    over = peak - _KNEE
    return linear * (_KNEE + (1 - _KNEE) * over / (over + 1 - _KNEE)) / peak
