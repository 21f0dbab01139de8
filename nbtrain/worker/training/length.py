"""Know how many steps a job has. With a time budget, that is worked out from the time of its first steps."""

from __future__ import annotations

import bisect
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from nbtrain import events
from nbtrain.settings.interludes import previews_after, saves_after
from nbtrain.settings.job import Job
from nbtrain.settings.limits import MOST_STEPS
from nbtrain.tasks import Train
from nbtrain.worker.context import Context

Activity = Literal["step", "save", "preview"]
_MOST_TIMED_SECONDS = 180  # a card that heats up has slowed down by then
_TIMED_SHARE = 0.25
_SAVES_IN_AN_EXPORT = 2  # it reads a checkpoint, and writes about as much


@dataclass(frozen=True)
class Pace:
    """The measured seconds of one step, one save and one preview."""

    step: float
    save: float
    preview: float

    def seconds(self, job: Job, done: int, steps: int) -> float:
        """Return the time from step `done` to the exported file, for a job of this many `steps`."""
        training = (steps - done) * self.step
        saves = saves_after(job, done, steps, training)
        previews = previews_after(job, done, steps)
        return training + (saves + _SAVES_IN_AN_EXPORT) * self.save + previews * self.preview

    def steps_within(self, seconds: float, job: Job, done: int) -> int:
        """Return the length of the longest job that ends within `seconds`. It has at least one more step."""
        lengths = range(done + 1, MOST_STEPS)
        fitting = bisect.bisect_right(lengths, seconds, key=lambda steps: self.seconds(job, done, steps))
        return done + max(1, fitting)


class Length:
    """The job's number of steps. Until `is_fixed`, that is a guess, and the loop times what it does."""

    def __init__(self, context: Context, request: Train) -> None:
        self.context = context
        self.record = request.record
        self.deadline = request.deadline
        self.steps = context.job.steps
        self.reloading_seconds = 0.0
        """For each step, its share of the time between two rounds of captions."""
        self._seconds: dict[Activity, list[float]] = defaultdict(list)

    @property
    def is_fixed(self) -> bool:
        """Return whether `steps` is final."""
        return self.deadline is None

    @contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        """Note how long a `with` block takes."""
        began = time.perf_counter()
        yield
        if not self.is_fixed:
            self._seconds[activity].append(time.perf_counter() - began)

    def has_timed(self, activity: Activity) -> bool:
        """Return whether the activity has been timed at least once."""
        return bool(self._seconds[activity])

    def has_timed_enough_steps(self) -> bool:
        """Return whether the length can now be fixed. All processes get the same answer."""
        return not self.is_fixed and self.context.processes.from_main(self._has_timed_enough_steps)

    def fix(self, done: int) -> None:
        """Choose the steps that end the job at its deadline, and put them on record."""
        assert self.deadline
        self.steps = self.context.processes.from_main(lambda: self._steps_by_the_deadline(done))
        self.record.job["steps"] = self.steps
        self.record.minutes = self.deadline.minutes
        self.context.emit(events.LengthFixed(self.steps, self.deadline.minutes))
        self.deadline = None

    @property
    def _seconds_left(self) -> float:
        assert self.deadline
        return self.deadline.time - time.time()

    @property
    def _warm_steps(self) -> list[float]:
        """The times of the steps after the first, which also warms up."""
        return self._seconds["step"][1:] or self._seconds["step"]

    def _has_timed_enough_steps(self) -> bool:
        job = self.context.job
        count = len(self._seconds["step"]) - 1
        # The learning rate follows the guess for now, so that must not come near its end.
        if self._seconds_left <= 0 or count >= _TIMED_SHARE * (self.steps - self.record.segment.start):
            return True
        if not count or (job.preserves_prior and count % job.prior_every):
            return False  # steps with and without a class image have to count in their true proportion
        timed = sum(self._warm_steps)
        return timed >= min(_MOST_TIMED_SECONDS, _TIMED_SHARE * (timed + self._seconds_left))

    def _steps_by_the_deadline(self, done: int) -> int:
        pace = Pace(
            step=statistics.mean(self._warm_steps) + self.reloading_seconds,
            save=statistics.mean(self._seconds["save"]),
            preview=statistics.mean(self._seconds["preview"] or [0]),
        )
        return pace.steps_within(self._seconds_left, self.context.job, done)
