"""Define a step's row in the table of scores, and compare two rows within their errors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from nbtrain.scoring.closeness import Closeness


@dataclass(frozen=True)
class Row:
    """One step's row in the table of scores."""

    columns: ClassVar[tuple[str, ...]] = ("DINOv2 cosine", "likeness", "follows prompt", "drift", "copying", "score")

    step: int
    similarity: float
    """The mean DINOv2 cosine between the pictures and the photos."""
    likeness: float
    """How much the pictures look like the subject, from 0 for the base model's to 1 for the photos."""
    follows_prompt: float
    """The share of pictures that show the place that their prompt names."""
    drift: float
    """How much likeness the pictures of the class have gained."""
    copying: float
    """The share of pictures that are nearly a copy of a photo."""
    score: float
    error: float
    """The standard error of `score`."""

    def cells(self) -> list[str]:
        """Return the row's text under each of `columns`."""
        numbers = (self.similarity, self.likeness, self.follows_prompt, self.drift, self.copying)
        return [*(f"{number:.2f}" for number in numbers), with_error(self)]


AnyRow = Row | Closeness


def beats(first: AnyRow, second: AnyRow) -> bool:
    """Return whether the first score is higher by more than the error of the difference. Without an error, none is."""
    if first.error is None or second.error is None:
        return False
    return first.score - second.score > math.hypot(first.error, second.error)


def are_close(first: AnyRow, second: AnyRow) -> bool:
    """Return whether neither score beats the other."""
    return not beats(first, second) and not beats(second, first)


def with_error(row: AnyRow) -> str:
    """Return a row's score as text, such as "0.42 ± 0.05"."""
    if row.error is None:
        return f"{row.score:.2f}"
    return f"{row.score:.2f} ± {row.error:.2f}"
