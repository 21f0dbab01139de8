"""Compare Adafactor with AdamW in a full fine-tune of the practice model, each at its own best rate.

Quality is judged as in quality_practice.py. Rates are tuned on two toys, and the figures are from the three others.
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass

import trials
from practice_trial import judged, scratch, silent
from quality_practice import TEST_SUBJECTS, TUNING_SUBJECTS
from trials import Journal, Point

import nbtrain

FIRST_RATE = 2e-4
STEPS = (100, 200)


@dataclass(frozen=True)
class Trial:
    """One full fine-tune."""

    optimizer: str
    learning_rate: float
    subject: int
    seed: int


def quality(trial: Trial) -> list[Point]:
    """Train, and return the judged quality after each of `STEPS`."""
    points: list[Point] = []
    with scratch() as folder:
        job = nbtrain.practice_job(folder, trial.subject).replace(
            method="full",
            optimizer=trial.optimizer,
            learning_rate=trial.learning_rate,
            seed=trial.seed,
            batch_size=1,
            lr_schedule="constant",
            preview_every=0,
        )
        for steps in STEPS:
            run = nbtrain.train(job.replace(steps=steps), silent)
            found = judged(lambda *order, run=run: run.sample(*order, on_event=silent), run.job, trial.subject)
            points.append({"steps": steps, **found})
    return points


def main() -> None:
    """Tune each optimizer's rate, and print the quality that it reaches."""
    options = trials.parser(__doc__).parse_args()
    journal = Journal(options.results / "full.jsonl", options.workers)
    curves = {}
    for name in ("adamw", "adafactor"):

        def score(rate: float, name: str = name) -> float:
            results = journal.results(quality, [Trial(name, rate, subject, 0) for subject in TUNING_SUBJECTS])
            return statistics.mean(point["quality"] for points in results.values() for point in points)

        rate, _ = trials.tuned_rate(score, FIRST_RATE)
        tried = [Trial(name, rate, *run) for run in itertools.product(TEST_SUBJECTS, range(options.seeds))]
        curves[f"{name} at {rate:g}"] = trials.averaged(journal.results(quality, tried).values())
    trials.print_table(curves, digits=2)


if __name__ == "__main__":
    main()
