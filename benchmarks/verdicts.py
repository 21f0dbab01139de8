"""Measure how often `score` gives the right verdict, on practice runs that are too short, right and too long.

What a run really is comes from its pictures' pixels, by a judge that scoring never sees. Runs are kept in the output
folder, so that this can be stopped and run again.
"""

from __future__ import annotations

import argparse
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from checkpoint_choice import quiet, truth

import nbtrain
from nbtrain.practice import world

TOO_LONG = {"steps": 1000, "learning_rate": 5e-3, "lr_schedule": "constant", "batch_size": 1, "captions": {}}
KINDS: dict[str, dict[str, Any]] = {
    "far too short": {"steps": 4},
    "too short": {"steps": 25, "lr_schedule": "constant"},
    "right": {},
    "too long": TOO_LONG,
}
RIGHT_VERDICTS = {
    "far too short": ("learned_nothing",),
    "too short": ("learned_nothing", "undertrained"),
    "right": ("good",),
    "too long": ("overtrained",),
}


def trained(folder: Path, subject: int, seed: int, kind: str) -> nbtrain.Run:
    """Return the run of that kind. With an odd seed, the right one uses the fast recipe."""
    recipe = "classic"
    if kind == "right" and seed % 2:
        recipe = "fast"
    home = folder / f"subject-{subject}"
    job = nbtrain.practice_job(home, subject, recipe).replace(**KINDS[kind])
    return nbtrain.train(job.replace(seed=seed, preview_every=0, output=home / f"{kind} {seed}"), quiet)


def main() -> None:
    """Print each run's verdict beside its true quality, and then how many verdicts were right."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/verdicts"))
    parser.add_argument("--subjects", type=int, nargs="+", default=range(len(world.SUBJECTS)))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    verdicts: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    for subject, seed, kind in itertools.product(options.subjects, options.seeds, KINDS):
        run = trained(options.output, subject, seed, kind)
        scores = run.score(on_event=quiet)
        shown, quality = truth(run, world.SUBJECTS[subject], run.step)
        verdicts[kind][scores.verdict] += 1
        print(f"subject {subject}, seed {seed}, {kind}: {scores.verdict}; shown {shown:.2f}, quality {quality:.2f}")
    for kind, counts in verdicts.items():
        right = sum(counts[verdict] for verdict in RIGHT_VERDICTS[kind])
        print(f"{kind}: {right} of {counts.total()} right, {dict(counts)}")


if __name__ == "__main__":
    main()
