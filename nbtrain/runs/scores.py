"""Turn what each step drew into scores, and recommend a step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from nbtrain.core.text import as_html
from nbtrain.runs import likeness
from nbtrain.runs.likeness import Likeness, Looks

COPY_COSINE = 0.95
_DINO_REACH = 0.5


@dataclass(frozen=True)
class Drawn:
    """One step's pictures: of the subject in each of `places` in turn, and of its class."""

    subject: Looks
    of_class: Looks
    places: int


@dataclass(frozen=True)
class Row:
    step: int
    similarity: float
    """The mean DINOv2 cosine between the pictures and the photos."""
    likeness: float
    follows_prompt: float
    drift: float
    copying: float
    score: float
    error: float
    """The standard error of `score`."""


class Best(int):
    """A step's number, which can be given as `step=`, with the reason for it."""

    reason: str

    @property
    def step(self) -> int:
        return int(self)

    def __repr__(self) -> str:
        return self.reason


@dataclass(frozen=True, repr=False)
class Scores:
    rows: list[Row]
    """The base model, as step 0, and then each kept step."""
    measure: str

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls([Row(**row) for row in stored["rows"]], stored["measure"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"best": self.best.step, "reason": self.best.reason}

    @property
    def best(self) -> Best:
        top, last = max(self.rows[1:], key=lambda row: row.score), self.rows[-1]
        close = [
            str(row.step)
            for row in self.rows[1:]
            if row is not top and top.score - row.score < np.hypot(top.error, row.error)
        ]
        worse = {
            "looks less like the subject": top.likeness - last.likeness,
            "follows the prompt less": top.follows_prompt - last.follows_prompt,
            "pulls the class toward the subject": last.drift - top.drift,
            "copies the photos more": last.copying - top.copying,
        }
        best = Best(top.step)
        best.reason = f"Step {top.step} scores best: {top.score:.2f} ± {top.error:.2f}. " + (
            "It is the last one, so more steps may be better still."
            if top is last
            else (
                f"The last step scores {last.score:.2f}, mainly because it"
                f" {max(worse, key=lambda reason: worse[reason])}."
            )
        )
        best.reason += f" Too close to tell apart from it: {', '.join(close)}." * bool(close)
        return best

    def __repr__(self) -> str:
        return "\n".join([*("".join(f"{cell:>16}" for cell in row) for row in self._table()), self._footer()])

    def _repr_html_(self) -> str:
        rows = (
            "".join(f'<td style="padding:0 10px;text-align:right">{cell}</td>' for cell in row) for row in self._table()
        )
        return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table><p>{as_html(self._footer())}</p>"

    def _footer(self) -> str:
        return f"{self.best.reason} Likeness and drift are measured by {self.measure}."

    def _table(self) -> Iterator[list[str]]:
        yield ["step", "DINOv2 cosine", "likeness", "follows prompt", "drift", "copying", "score"]
        for row in self.rows:
            numbers = (row.similarity, row.likeness, row.follows_prompt, row.drift, row.copying)
            yield [
                str(row.step or "base"),
                *(f"{number:.2f}" for number in numbers),
                f"{row.score:.2f} ± {row.error:.2f}",
            ]


def rate(photos: Looks, drawn: dict[int, Drawn]) -> Scores:
    """`drawn` starts with the base model, as step 0."""
    measures = {"DINOv2": likeness.by_dino(photos, drawn[0].subject)}

    def reach(name: str) -> float:
        return max(float(measures[name](step.subject).mean()) for step in drawn.values())

    # If no step gets halfway to the photos in DINOv2's eyes, it may be blind to this subject.
    if reach("DINOv2") < _DINO_REACH and len(photos.thumbnails) > 1:
        measures["recurring patches of pixels"] = likeness.by_patches(photos, drawn[0].subject)
    name = max(measures, key=reach)
    return Scores([_row(step, one, drawn[0], photos, measures[name]) for step, one in drawn.items()], name)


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
