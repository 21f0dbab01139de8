"""Measure held-out loss and harm against FLOPs on google/ddpm-cifar10-32, for each recipe at its own best rate.

PHOTOS holds a folder of JPEGs for each subject. Rates are tuned on the first, and the figures are from the others.
"""

from __future__ import annotations

import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import trials
from ddpm_trial import CLASS, Trial, losses
from trials import Journal, Point

FIRST_RATE = 4e-3
TUNING_SEEDS = 2
TUNING_TFLOP = (1.5,)
TFLOP = (0.75, 1.5, 3.0)
RECIPES: dict[str, dict[str, Any]] = {
    "classic": {},
    "classic, stratified": {"stratified_timesteps": True},
    "fast, not averaged": {"recipe": "fast", "ema": False},
    "fast": {"recipe": "fast"},
    "classic, with a prior": {"class_prompt": CLASS, "prior_every": 1},
    "fast, with a prior": {"recipe": "fast", "class_prompt": CLASS},
    "fast, with a prior in every step": {"recipe": "fast", "class_prompt": CLASS, "prior_every": 1},
}
# What each pair shows: the second has it, and the first has not.
INGREDIENTS = {
    "stratified timesteps": ("classic", "classic, stratified"),
    "Muon": ("classic, stratified", "fast, not averaged"),
    "the average": ("fast, not averaged", "fast"),
    "all three": ("classic", "fast"),
    "the sparser prior": ("fast, with a prior in every step", "fast, with a prior"),
    "the whole recipe": ("classic, with a prior", "fast, with a prior"),
}
BOTH = ("classic", "fast")
MEASURES = ("held out", "other pictures")
Results = list[list[Point]]


def measured(journal: Journal, settings: dict[str, Any], runs: Any, tflop: tuple[float, ...]) -> Results:
    """Return the losses with these settings for each of `runs`, which are pairs of a subject and a seed."""
    tried = [Trial(tuple(settings.items()), str(subject), seed, tflop) for subject, seed in runs]
    return list(journal.results(losses, tried).values())


def tuned_rate(journal: Journal, settings: dict[str, Any], subject: Path) -> float:
    """Return the rate with the lowest mean of both losses on one subject."""

    def score(rate: float) -> float:
        runs = [(subject, seed) for seed in range(TUNING_SEEDS)]
        results = measured(journal, settings | {"learning_rate": rate}, runs, TUNING_TFLOP)
        # By the held-out photo alone, a rate can win by a hair and do several times the harm.
        return -statistics.mean(point[name] for points in results for point in points for name in MEASURES)

    return trials.tuned_rate(score, FIRST_RATE)[0]


def usual_steps(recipe: str) -> int:
    """Return a recipe's default number of steps."""
    return Trial((("recipe", recipe), ("class_prompt", CLASS)), "", 0).job.steps


def differences(before: Results, after: Results) -> str:
    """Describe the mean change in each loss. Runs are compared in pairs, since the held-out photo matters most."""
    said = []
    for name in MEASURES:
        changes = [
            statistics.mean(new[name] - old[name] for old, new in zip(*pair, strict=True))
            for pair in zip(before, after, strict=True)
        ]
        said.append("{} {:+.4f} ± {:.4f}".format(name, *trials.mean_and_error(changes)))
    return ", ".join(said)


def main() -> None:
    """Print each recipe's curve, and what each ingredient of the fast recipe adds."""
    parser = trials.parser(__doc__)
    parser.add_argument("photos", type=Path)
    options = parser.parse_args()
    journal = Journal(options.results / "ddpm.jsonl", options.workers)
    (tuning, *testing) = sorted(options.photos.glob("*/"))
    runs = list(itertools.product(testing, range(options.seeds)))
    results = {}
    for name, settings in RECIPES.items():
        rate = tuned_rate(journal, settings, tuning)
        print(f"{name}: a rate of {rate:g}", flush=True)
        results[name] = measured(journal, settings | {"learning_rate": rate}, runs, TFLOP)
    curves = {name: trials.averaged(each) for name, each in results.items()}
    (options.results / "ddpm.json").write_text(json.dumps(curves))
    trials.print_table(curves, digits=4)
    for ingredient, pair in INGREDIENTS.items():
        print(f"{ingredient}:", differences(*(results[name] for name in pair)), flush=True)
    print("\nWith the steps, rate and rank that a Stable Diffusion subject gets by default, but no prior:")
    runs = [(subject, seed) for seed, subject in enumerate([tuning, *testing])]
    usual = {name: measured(journal, {"recipe": name, "steps": usual_steps(name)}, runs, ()) for name in BOTH}
    trials.print_table({name: trials.averaged(each) for name, each in usual.items()}, digits=4)
    print(differences(*usual.values()))


if __name__ == "__main__":
    main()
