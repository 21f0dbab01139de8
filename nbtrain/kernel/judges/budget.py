"""Keep scoring short: choose the steps that it has time for, and say how long it will take."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

from nbtrain.core.remedies import Remedy
from nbtrain.events import Notice
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.planning.times import Wait

SHARE_OF_TRAINING = 1 / 5
LEAST_SECONDS = 30
"""Scoring may always take this long, however short the training was."""
_MEASURING_SECONDS = 0.2  # for each picture


@dataclass(frozen=True)
class Budget:
    """The time that scoring a run has, and what one picture costs. Both are estimates for this machine."""

    seconds: float
    picture_seconds: float

    @classmethod
    def of(cls, sampler: RunSampler, trained_steps: int, sample_steps: int) -> Self:
        """Return the budget for a run of that length, whose pictures take that many denoising steps."""
        trained = sampler.plan(steps=trained_steps)
        scoring = sampler.plan(sample_steps=sample_steps)
        if not trained or not scoring:  # a small model on a CPU
            return cls(LEAST_SECONDS, _MEASURING_SECONDS)
        minutes = sum(trained.times[wait] for wait in (Wait.ENCODING, Wait.CLASS_IMAGES, Wait.TRAINING))
        seconds = max(LEAST_SECONDS, SHARE_OF_TRAINING * 60 * minutes)
        return cls(seconds, scoring.estimate.picture_seconds(scoring.setup, scoring.hardware) + _MEASURING_SECONDS)

    def rows_of(self, pictures: int) -> int:
        """Return how many rows of that many pictures there is time for."""
        return int(self.seconds / self.picture_seconds / pictures)

    def notice(self, pictures: int, scored: list[int], kept: list[int]) -> Notice:
        """Return the notice that says how long scoring will take, and whether it leaves steps out."""
        minutes = max(1, round(pictures * self.picture_seconds / 60))
        text = f"Scoring draws {pictures} pictures, which takes roughly {minutes} min."
        if scored != kept:
            text += f" To stay short, it rates {len(scored)} of the {len(kept)} kept steps. {Remedy.SCORE_ALL}"
        return Notice(text, code="scoring_time")


def spread(steps: list[int], most: int) -> list[int]:
    """Return up to `most` of the steps, evenly spaced, and always the last."""
    count = max(1, min(most, len(steps)))
    return [steps[math.ceil(len(steps) * number / count) - 1] for number in range(1, count + 1)]
