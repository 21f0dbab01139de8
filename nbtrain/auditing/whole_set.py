"""Find what is wrong with photos beside one another: repeats, strangers, and too little variety."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbtrain.auditing.measures import Measures
from nbtrain.core.findings import Findings

# All of these are cosines. They were chosen on real photos; docs/measurements.md says how.
SAME_CONTENT = 0.965
SAME_LAYOUT = 0.99
SIMILAR_CONTENT = 0.9
SIMILAR_LAYOUT = 0.8
RELATED_LAYOUT = 0.5
SIMILAR_POSE = 0.84
LEAST_COHESION = 0.5
ODD_SHARE_OF_COHESION = 0.45
SAME_SUBJECT = 0.6
SAME_BACKGROUND = 0.8
SAME_POSE = 0.7
_FEWEST_FOR_A_MAJORITY = 4
_MOST_COMPARED = 500  # photos that stand for a large set


@dataclass(frozen=True)
class Audited:
    """One photo with its measures."""

    name: str
    measures: Measures
    pixels: int
    faults: int
    """How many findings it has by itself."""


def check_repeats(photos: Sequence[Audited], findings: Findings) -> None:
    """Add a finding for each photo that is nearly the same as a better one."""
    best_first = sorted(photos, key=_rank)
    embeddings = _stacked(best_first, "embedding")
    layouts = _stacked(best_first, "layout")
    poses = _stacked(best_first, "pose")
    is_kept = np.zeros(len(best_first), bool)
    repeats = defaultdict(list)
    for index, photo in enumerate(best_first):
        content = embeddings[:index] @ embeddings[index]
        layout = layouts[:index] @ layouts[index]
        is_copy = ((content > SAME_CONTENT) & (layout > RELATED_LAYOUT)) | (layout > SAME_LAYOUT)
        is_similar = (content > SIMILAR_CONTENT) & (layout > SIMILAR_LAYOUT)
        originals = []
        for other in np.flatnonzero((is_copy | is_similar) & is_kept[:index]):
            # Drawings on one plain ground are all similar, and only their poses tell them apart.
            if is_copy[other] or poses[other] @ poses[index] > SIMILAR_POSE:
                originals.append(other)
        if originals:
            repeats[best_first[originals[0]].name].append(photo.name)
        else:
            is_kept[index] = True

    for better, names in repeats.items():
        message = f"is nearly the same as {better}, which is at least as good. Remove this one"
        if len(names) > 1:
            message = f"is one of {len(names) + 1} nearly equal shots, of which {better} is the best. Remove this one"
        for name in names:
            findings.warn("near_duplicate", name, message)


def check_strangers(photos: Sequence[Audited], findings: Findings) -> None:
    """Add a finding for each photo that shows something else than most do. A mixed set has no such majority."""
    if len(photos) < _FEWEST_FOR_A_MAJORITY:
        return
    sample = _stacked(_spread(photos), "embedding")
    cosines = sample @ sample.T
    majority = len(sample) // 2 + 1
    # The core is the photo with the closest majority around it, together with that majority.
    nearest = np.argsort(-cosines, axis=1)[:, :majority]
    centre = np.take_along_axis(cosines, nearest, axis=1).mean(axis=1).argmax()
    core = sample[nearest[centre]]
    cohesion = _pair_cosines(core).mean()
    if cohesion < LEAST_COHESION:
        return
    core_subjects = _stacked(_spread(photos), "subject")[nearest[centre]]
    as_a_whole = _likeness(_stacked(photos, "embedding"), core)
    by_subject = _likeness(_stacked(photos, "subject"), core_subjects)
    for photo, whole, subject in zip(photos, as_a_whole, by_subject, strict=True):
        # A striking place can make a photo of the right subject look strange as a whole.
        if whole < ODD_SHARE_OF_COHESION * cohesion and subject < SAME_SUBJECT:
            message = "seems to show something else than most of the photos. If it is not your subject, remove it"
            findings.warn("odd_one_out", photo.name, message)


def check_variety(photos: Sequence[Audited], findings: Findings) -> None:
    """Add a finding if all photos have the same background, or the same pose."""
    if len(photos) < _FEWEST_FOR_A_MAJORITY:
        return
    sample = _spread(photos)
    if _nearly_all_above(_stacked(sample, "background"), SAME_BACKGROUND):
        message = "All photos have the same background, which the LoRA will learn too. Add some from other places."
        findings.warn("same_background", "", message)
    if _nearly_all_above(_stacked(sample, "pose"), SAME_POSE):
        message = "All photos show the same pose, and the LoRA will draw only that. Add some from other angles."
        findings.warn("same_pose", "", message)


def _likeness(vectors: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Return each vector's cosine to the nearest few of the core. A subject looks different from another side."""
    return np.quantile(vectors @ core.T, 0.9, axis=1)


def _rank(photo: Audited) -> tuple[int, float, int, int]:
    """Return a key by which better photos come first: with fewer faults, then sharper, then larger.

    Of equal ones, the longer name is usually the copy's.
    """
    return photo.faults, -round(photo.measures.sharpness, 1), -photo.pixels, len(photo.name)


def _nearly_all_above(vectors: np.ndarray, limit: float) -> bool:
    return bool(np.quantile(_pair_cosines(vectors), 0.2) > limit)


def _pair_cosines(vectors: np.ndarray) -> np.ndarray:
    return (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]


def _spread(photos: Sequence[Audited]) -> Sequence[Audited]:
    return photos[:: 1 + len(photos) // _MOST_COMPARED]


def _stacked(photos: Sequence[Audited], measure: str) -> np.ndarray:
    return np.stack([getattr(photo.measures, measure) for photo in photos]).astype(np.float32)
