"""Find the same picture twice, also when one copy was resized or saved again."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image

_NEIGHBOURS = 64
_LARGEST_DIFFERENCE = 8


def signature(image: Image.Image) -> bytes:
    return image.resize((12, 12), Image.Resampling.BOX).tobytes()


def find_duplicates(signatures: list[bytes]) -> Iterator[tuple[int, int]]:
    """Pairs (later, earlier). Only pictures of nearly equal brightness are compared, which keeps the time linear."""
    if not signatures:
        return
    pixels = np.frombuffer(b"".join(signatures), np.uint8).reshape(len(signatures), -1)
    order = np.argsort(pixels.sum(axis=1), kind="stable")
    for place, index in enumerate(order):
        near = order[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
        near = near[near < index]
        same = near[np.abs(pixels[near].astype(np.int16) - pixels[index]).max(axis=1) <= _LARGEST_DIFFERENCE]
        if len(same):
            yield int(index), int(same.min())
