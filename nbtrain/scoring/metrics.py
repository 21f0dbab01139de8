"""Compute each step's scores from the pictures that it generated."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from nbtrain.scoring import likeness
from nbtrain.scoring.likeness import Likeness, Looks
from nbtrain.scoring.rows import Row
from nbtrain.scoring.scores import Scores

COPY_COSINE = 0.95
"""A picture whose DINOv2 cosine to a photo is above this counts as a copy of it."""
_MIN_DINO_LIKENESS = 0.5
_MOST_LEAST_LEARNED = 3


@dataclass(frozen=True)
class Drawn:
    """One step's samples: of the subject, and of its class.

    The subject's samples come from `places` prompts, which each name a place. They are grouped by prompt.
    """

    subject: Looks
    of_class: Looks
    places: int
    shown: list[Image.Image] = field(default_factory=list)
    """Some of the pictures themselves, for people to look at."""


def rate(photos: Looks, drawn: dict[int, Drawn]) -> Scores:
    """Return a run's scores, given its samples by step. The first are the base model's, as step 0."""
    rows, measure_name = rate_each(photos, [(step, samples, drawn[0]) for step, samples in drawn.items()])
    return Scores(rows, measure_name)


def rate_each(photos: Looks, steps: list[tuple[int, Drawn, Drawn]]) -> tuple[list[Row], str]:
    """Return a row of scores for each step, and the name of the one measure of likeness that was used for all.

    Each of `steps` is a step's number, its samples, and the samples of its base model.
    """
    _, _, first_base = steps[0]
    measures = {"DINOv2": likeness.by_dino(photos, first_base.subject)}

    def best_likeness(name: str) -> float:
        return max(float(measures[name](samples.subject).mean()) for _, samples, _ in steps)

    # If no step gets halfway to the photos by DINOv2's measure, it may be blind to this subject.
    if best_likeness("DINOv2") < _MIN_DINO_LIKENESS and len(photos.thumbnails) > 1:
        measures["recurring patches of pixels"] = likeness.by_patches(photos, first_base.subject)
    name = max(measures, key=best_likeness)
    rows = [_score_step(step, samples, base, photos, measures[name]) for step, samples, base in steps]
    return rows, name


def least_learned(photos: Looks, base: Drawn, trained: Drawn) -> list[int]:
    """Return the indices of the few photos toward which the samples have moved least, the least first."""
    before = (base.subject.embeddings @ photos.embeddings.T).mean(axis=0)
    after = (trained.subject.embeddings @ photos.embeddings.T).mean(axis=0)
    count = min(_MOST_LEAST_LEARNED, len(before) // 3)
    return [int(index) for index in np.argsort(after - before)[:count]]


def _score_step(step: int, samples: Drawn, base: Drawn, photos: Looks, measure: Likeness) -> Row:
    likenesses = measure(samples.subject).clip(0, 1)
    follows_prompt = _follows_prompt(samples, base)
    cosines = samples.subject.embeddings @ photos.embeddings.T
    is_copy = cosines.max(axis=1) > COPY_COSINE
    # Drift is how far the pictures of the class have moved toward the subject.
    drift = 0.0
    if len(samples.of_class.embeddings) > 0:
        shifts = measure(samples.of_class) - measure(base.of_class)
        drift = float(np.clip(shifts.mean(), 0, 1))

    # A picture counts if it is no copy and shows the place that was asked for. Likeness is squared, since half alike
    # is far less than half as good.
    picture_scores = likenesses**2 * follows_prompt * ~is_copy * (1 - drift / 2)
    # One added zero keeps a few lucky pictures from looking like certainty.
    error = np.append(picture_scores, 0).std(ddof=1) / len(picture_scores) ** 0.5
    return Row(
        step=step,
        similarity=float(cosines.mean()),
        likeness=float(likenesses.mean()),
        follows_prompt=float(follows_prompt.mean()),
        drift=drift,
        copying=float(is_copy.mean()),
        score=float(picture_scores.mean()),
        error=float(error),
    )


def _follows_prompt(samples: Drawn, base: Drawn) -> np.ndarray:
    """Return, for each picture, whether its colours are nearest to the base model's pictures of the same place."""
    count = len(samples.subject.thumbnails)
    differences = np.abs(samples.subject.thumbnails[:, None] - base.subject.thumbnails)
    distance_by_place = differences.reshape(count, samples.places, -1).mean(axis=2)
    requested_place = np.arange(count) // (count // samples.places)
    return distance_by_place.argmin(axis=1) == requested_place
