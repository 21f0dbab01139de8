"""Two measures of how much a picture looks like the photos' subject. Each runs from 0, the base model's pictures, to 1,
the likeness of the photos to one another.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_PATCH = 5
_SUBJECT_SHARE = 0.05
_MOST_PHOTOS = 8


@dataclass(frozen=True)
class Looks:
    """Some pictures, as DINOv2 embeddings and as thumbnails from 0 to 1."""

    embeddings: np.ndarray
    thumbnails: np.ndarray

    def __getitem__(self, which: slice) -> Looks:
        return Looks(self.embeddings[which], self.thumbnails[which])


Likeness = Callable[[Looks], np.ndarray]


def among(embeddings: np.ndarray) -> float:
    """The mean cosine between two different pictures."""
    return (
        float((embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)].mean()) if len(embeddings) > 1 else 1.0
    )


def by_dino(photos: Looks, base: Looks) -> Likeness:
    def cosine(pictures: Looks) -> np.ndarray:
        return (pictures.embeddings @ photos.embeddings.T).mean(axis=1)

    floor = cosine(base).mean()
    # Photos that differ widely must not stretch the scale without end.
    return lambda pictures: (cosine(pictures) - floor) / max(among(photos.embeddings) - floor, 0.1)


def by_patches(photos: Looks, base: Looks) -> Likeness:
    """The subject is the patches of pixels that come back in every photo, and not in the base model's pictures.

    This suits flat drawings, whose colours and markings DINOv2 hardly sees. It needs two photos or more.
    """
    own, wanted, ceiling = photos.thumbnails[:_MOST_PHOTOS], [], []
    for index, photo in enumerate(own):
        patches = _patches(photo)
        to_others, to_base = (
            _nearest(patches, np.delete(own, index, axis=0)).mean(0),
            _nearest(patches, base.thumbnails).mean(0),
        )
        chosen = np.argsort(to_others - to_base)[: int(_SUBJECT_SHARE * len(patches))]
        wanted.append(patches[chosen])
        ceiling.append(to_others[chosen].mean())
    subject = np.concatenate(wanted)
    floor = _nearest(subject, base.thumbnails).mean()
    return lambda pictures: (
        (floor - _nearest(subject, pictures.thumbnails).mean(1)) / max(floor - np.mean(ceiling), 0.01)
    )


def _patches(thumbnail: np.ndarray) -> np.ndarray:
    return sliding_window_view(thumbnail, (_PATCH, _PATCH, 3)).reshape(-1, _PATCH * _PATCH * 3)


def _nearest(patches: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """For each thumbnail and each patch, the root mean square difference to the most similar place in it."""
    squares = [((places**2).sum(1) - 2 * patches @ places.T).min(1) for places in map(_patches, thumbnails)]
    return np.sqrt((np.array(squares) + (patches**2).sum(1)).clip(0) / patches.shape[1])
