"""Define `Judge`, which scores and compares the runs of one objective."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from PIL import Image

from nbtrain.core.pictures import Pictures
from nbtrain.events import Listener
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.runs.record import Record
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.rows import Row
from nbtrain.scoring.scores import Scores
from nbtrain.settings.job import Job

Prompts = str | Sequence[str] | None
SCORED_PICTURES = 12
"""The number of pictures on which each run of a comparison is scored."""


class JudgedRun(Protocol):
    """The part of `Run` that a judge uses."""

    path: Path
    job: Job
    record: Record
    _sampler: RunSampler

    def export(self, step: int, *, on_event: Listener) -> Path:
        """Return the path of a step's weights."""

    def sample(
        self,
        prompt: str,
        count: int,
        seed: int,
        *,
        base: bool,
        step: int,
        on_event: Listener,
        strength: float = 1.0,
        size: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Pictures:
        """Generate pictures with a step's weights."""


@dataclass(frozen=True)
class Candidate:
    """A run at one of its steps, with the name that a comparison gives it."""

    run: JudgedRun
    step: int
    name: str


@dataclass(frozen=True)
class Judgement:
    """The result of comparing several candidates."""

    scores: Sequence[Row | Closeness]
    """One for each candidate, or none at all."""
    note: str
    """How the scores were measured, or why there are none."""
    make_grid: Callable[[list[str]], Image.Image]
    """Lays out the pictures, given a heading for each candidate. A heading can depend on the scores."""


class Judge(Protocol):
    """Says how good the results of one objective are."""

    def needs_base(self, job: Job) -> bool:
        """Return whether judging this job's run needs its base model."""

    def score(self, run: JudgedRun, steps: list[int], count: int, thorough: bool, listener: Listener) -> Scores:
        """Score the steps on about `count` pictures each. Unless `thorough`, score only what the `Budget` allows."""

    def compare_steps(
        self, run: JudgedRun, labels: dict[int, str], prompts: Prompts, count: int, seed: int, listener: Listener
    ) -> Image.Image:
        """Return a grid with a row for each step in `labels`."""

    def compare_runs(
        self, candidates: list[Candidate], prompts: Prompts, count: int, seed: int, score: bool, listener: Listener
    ) -> Judgement:
        """Generate the same pictures with each candidate, and score them by one measure if `score` is set."""


def step_labels(steps: list[int], scores: Scores | None) -> dict[int, str]:
    """Return the heading of each step's row in a grid. The one that `scores` recommends says so."""
    labels = {step: f"Step {step}" for step in steps}
    if scores and scores.best:
        labels[int(scores.best)] += ": recommended"
    return labels


def tile_side(resolution: int) -> int:
    """Return the side, in pixels, at which a comparison grid shows pictures of that resolution."""
    return 128 if resolution <= 128 else 256
