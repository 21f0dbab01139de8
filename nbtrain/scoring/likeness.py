"""Measure, in two ways, how much a picture looks like the subject of the photos.

Each measure is scaled so that the base model's pictures get 0, and the photos, compared with one another, get 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_PATCH_SIDE = 5
_SUBJECT_SHARE = 0.05  # the share of a photo's patches that is taken to show the subject
_MAX_PHOTOS = 8


@dataclass(frozen=True)
class Looks:
    """A batch of pictures, as DINOv2 embeddings and as thumbnails with values from 0 to 1."""

    embeddings: np.ndarray
    thumbnails: np.ndarray

    def __getitem__(self, which: slice) -> Looks:
        return Looks(self.embeddings[which], self.thumbnails[which])


Likeness = Callable[[Looks], np.ndarray]
"""A measure, which returns the likeness of each picture in a batch."""


def among(embeddings: np.ndarray) -> float:
    """Return the mean cosine similarity over all pairs of different pictures, or 1 if there is no pair."""
    if len(embeddings) < 2:
        return 1.0
    cosines = embeddings @ embeddings.T
    above_diagonal = np.triu_indices(len(embeddings), 1)
    return float(cosines[above_diagonal].mean())


def by_dino(photos: Looks, base: Looks) -> Likeness:
    """Return a measure of likeness that uses the DINOv2 cosine similarity to the photos."""

    def cosine(pictures: Looks) -> np.ndarray:
        return (pictures.embeddings @ photos.embeddings.T).mean(axis=1)

    floor = cosine(base).mean()
    # Photos that differ widely must not stretch the scale without end.
    scale = max(among(photos.embeddings) - floor, 0.1)
    return lambda pictures: (cosine(pictures) - floor) / scale


def by_patches(photos: Looks, base: Looks) -> Likeness:
    """Return a measure of likeness that looks for the subject's patches of pixels. It needs two photos or more.

    The subject's patches are those that recur in every photo, and not in the base model's pictures. This suits flat
    drawings, whose colours and markings DINOv2 hardly sees.
    """
    thumbnails = photos.thumbnails[:_MAX_PHOTOS]
    chosen_patches = []
    photo_distances = []
    for index, photo in enumerate(thumbnails):
        patches = _patches(photo)
        to_other_photos = _nearest_distances(patches, np.delete(thumbnails, index, axis=0)).mean(0)
        to_base = _nearest_distances(patches, base.thumbnails).mean(0)
        count = int(_SUBJECT_SHARE * len(patches))
        chosen = np.argsort(to_other_photos - to_base)[:count]
        chosen_patches.append(patches[chosen])
        photo_distances.append(to_other_photos[chosen].mean())

    subject = np.concatenate(chosen_patches)
    base_distance = _nearest_distances(subject, base.thumbnails).mean()
    scale = max(base_distance - np.mean(photo_distances), 0.01)

    def likeness(pictures: Looks) -> np.ndarray:
        distances = _nearest_distances(subject, pictures.thumbnails).mean(1)
        return (base_distance - distances) / scale

    return likeness


def _patches(thumbnail: np.ndarray) -> np.ndarray:
    return sliding_window_view(thumbnail, (_PATCH_SIDE, _PATCH_SIDE, 3)).reshape(-1, _PATCH_SIDE * _PATCH_SIDE * 3)


def _nearest_distances(patches: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Return, by thumbnail and patch, the root mean square difference to the thumbnail's most similar patch."""
    # |a - b|² = |b|² - 2 a·b + |a|², and the last term does not affect which b is nearest.
    partial_squares = []
    for thumbnail in thumbnails:
        candidates = _patches(thumbnail)
        partial_squares.append(((candidates**2).sum(1) - 2 * patches @ candidates.T).min(1))
    squares = np.array(partial_squares) + (patches**2).sum(1)
    return np.sqrt(squares.clip(0) / patches.shape[1])
