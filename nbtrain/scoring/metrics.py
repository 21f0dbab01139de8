"""Turn what each step drew into its scores."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbtrain.scoring import likeness
from nbtrain.scoring.likeness import Likeness, Looks
from nbtrain.scoring.scores import Row, Scores

COPY_COSINE = 0.95
_DINO_REACH = 0.5


@dataclass(frozen=True)
class Drawn:
    """One step's pictures: of the subject in each of `places` in turn, and of its class."""

    subject: Looks
    of_class: Looks
    places: int


def rate(photos: Looks, drawn: dict[int, Drawn]) -> Scores:
    """`drawn` starts with the base model, as step 0."""
    return Scores(*rate_each(photos, [(step, one, drawn[0]) for step, one in drawn.items()]))


def rate_each(photos: Looks, steps: list[tuple[int, Drawn, Drawn]]) -> tuple[list[Row], str]:
    """Each step comes with its own base model's pictures. All are rated by one measure, whose name is returned."""
    untrained = steps[0][2].subject
    measures = {"DINOv2": likeness.by_dino(photos, untrained)}

    def reach(name: str) -> float:
        return max(float(measures[name](drawn.subject).mean()) for _, drawn, _ in steps)

    # If no step gets halfway to the photos in DINOv2's eyes, it may be blind to this subject.
    if reach("DINOv2") < _DINO_REACH and len(photos.thumbnails) > 1:
        measures["recurring patches of pixels"] = likeness.by_patches(photos, untrained)
    name = max(measures, key=reach)
    return [_row(*step, photos, measures[name]) for step in steps], name


def _row(step: int, drawn: Drawn, base: Drawn, photos: Looks, measure: Likeness) -> Row:
    alike, follows = measure(drawn.subject).clip(0, 1), _follows_prompt(drawn, base)
    cosines = drawn.subject.embeddings @ photos.embeddings.T
    copies = cosines.max(axis=1) > COPY_COSINE
    has_class = len(drawn.of_class.embeddings) > 0
    drift = float(np.clip((measure(drawn.of_class) - measure(base.of_class)).mean(), 0, 1)) if has_class else 0.0
    # A picture counts if it is new and in the place that was asked for. Half alike is far from half as good.
    worth = alike**2 * follows * ~copies * (1 - drift / 2)
    means = (cosines.mean(), alike.mean(), follows.mean(), drift, copies.mean(), worth.mean())
    # One imagined failure keeps a few lucky pictures from looking like certainty.
    error = np.append(worth, 0).std(ddof=1) / len(worth) ** 0.5
    return Row(step, *map(float, (*means, error)))


def _follows_prompt(drawn: Drawn, base: Drawn) -> np.ndarray:
    """Whether each picture's colours are nearest to what the base model drew for the same place."""
    count = len(drawn.subject.thumbnails)
    gaps = (
        np.abs(drawn.subject.thumbnails[:, None] - base.subject.thumbnails)
        .reshape(count, drawn.places, -1)
        .mean(axis=2)
    )
    return gaps.argmin(axis=1) == np.arange(count) // (count // drawn.places)
