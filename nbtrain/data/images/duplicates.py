"""Find the same picture twice, also when one copy was resized or saved again."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image

_NEIGHBOURS = 64
_LARGEST_DIFFERENCE = 8


def signature(image: Image.Image) -> bytes:
    """Return the pixels of a tiny thumbnail, by which pictures are compared."""
    return image.resize((12, 12), Image.Resampling.BOX).tobytes()


def find_duplicates(signatures: list[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the index of each duplicate, with that of the first picture that it repeats.

    Only pictures of nearly equal brightness are compared, which keeps the time linear.
    """
    if not signatures:
        return
    pixels = np.frombuffer(b"".join(signatures), np.uint8).reshape(len(signatures), -1)
    by_brightness = np.argsort(pixels.sum(axis=1), kind="stable")
    for rank, index in enumerate(by_brightness):
        neighbours = by_brightness[max(0, rank - _NEIGHBOURS) : rank + _NEIGHBOURS]
        earlier = neighbours[neighbours < index]
        differences = np.abs(pixels[earlier].astype(np.int16) - pixels[index]).max(axis=1)
        same = earlier[differences <= _LARGEST_DIFFERENCE]
        if len(same):
            yield int(index), int(same.min())
