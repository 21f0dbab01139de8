"""Measure on the practice model whether a prior in every fourth step protects the class as well as one in every step.

The jobs have the shape of a default one for Stable Diffusion: 800 steps of one photo, at a constant rate, with the text
encoder frozen. There the subject takes over its class most easily.
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

import trials
from practice_trial import judged, scratch, silent
from trials import Journal, Point

import nbtrain
from nbtrain.practice import judge, world

LIKE_A_DEFAULT_JOB = {
    "steps": 800,
    "batch_size": 1,
    "lr_schedule": "constant",
    "learning_rate": 3e-3,
    "train_text_encoder": False,
    "preview_every": 0,
}
PUBLISHED = "in every step"
PRIORS: dict[str, dict[str, Any]] = {
    PUBLISHED: {"prior_every": 1, "prior_weight": 1, "num_class_images": 100},
    "in every fourth step": {"prior_every": 4, "prior_weight": 2, "num_class_images": 25},
    "none": {"class_prompt": None},
    "in every fourth step, on 12 class images": {"prior_every": 4, "prior_weight": 2, "num_class_images": 12},
    "in every fourth step, at weight 4": {"prior_every": 4, "prior_weight": 4, "num_class_images": 25},
}
PICTURES = 16


@dataclass(frozen=True)
class Trial:
    """One of `PRIORS` on one toy."""

    prior: str
    subject: int
    seed: int


def quality(trial: Trial) -> list[Point]:
    """Train, and return how often the subject shows: for its own prompt, in new places and for its class."""
    with scratch() as folder:
        job = nbtrain.practice_job(folder, trial.subject).replace(seed=trial.seed, **LIKE_A_DEFAULT_JOB)
        run = nbtrain.train(job.replace(**PRIORS[trial.prior]), silent)
        own = run.sample(job.prompt, PICTURES, on_event=silent)
        shown = statistics.mean(judge.shows(picture, world.SUBJECTS[trial.subject]) for picture in own)
        return [{"subject": shown} | judged(lambda *order: run.sample(*order, on_event=silent), job, trial.subject)]


def main() -> None:
    """Print each prior's figures, and their differences from the published one's, run by run."""
    parser = trials.parser(__doc__)
    parser.add_argument("--priors", nargs="+", choices=PRIORS, default=list(PRIORS))
    options = parser.parse_args()
    journal = Journal(options.results / "sparse.jsonl", options.workers)
    runs = list(itertools.product(range(len(world.SUBJECTS)), range(options.seeds)))
    results = {}
    for prior in dict.fromkeys([PUBLISHED, *options.priors]):
        results[prior] = list(journal.results(quality, [Trial(prior, *run) for run in runs]).values())
        for name in ("subject", "drift", "quality"):
            changes = [new[name] - old[name] for [old], [new] in zip(results[PUBLISHED], results[prior], strict=True)]
            print("{}, {}: {:+.2f} ± {:.2f}".format(prior, name, *trials.mean_and_error(changes)), flush=True)
    trials.print_table({prior: trials.averaged(each) for prior, each in results.items()}, digits=2)


if __name__ == "__main__":
    main()
