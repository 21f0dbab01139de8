"""Measure quality against FLOPs on the practice model, for each recipe at its own best rate.

Quality is the share of samples that show the subject in a place that no photo shows, times the share of the class's
samples that do not show it. Rates are tuned on two toys, and the figures are from the three others.
"""

from __future__ import annotations

import itertools
import json
import statistics
from dataclasses import replace

import trials
from practice_trial import Trial, cost, quality
from trials import Curve, Journal

TUNING_SUBJECTS = (0, 1)
TEST_SUBJECTS = (2, 3, 4)
FIRST_RATE = 4e-3
TUNING_SEEDS = 2
# By recipe: its batch size and schedule, with the steps at which it is tuned and those at which it is measured.
# The classic one also gets to choose those of the demo, which were picked for it.
CANDIDATES = {
    "classic": [
        (1, "constant", (200, 400), (100, 200, 400, 800)),
        (2, "linear", (100, 200), (50, 100, 200, 400)),
    ],
    "fast": [(1, "constant", (200, 300), (50, 100, 200, 300))],
}


def tuned(journal: Journal, recipe: str, train_text_encoder: bool) -> Trial:
    """Return the recipe's trial with the batch size, schedule and rate that do best on the tuning subjects."""
    found = []
    for batch_size, schedule, tuning_steps, steps in CANDIDATES[recipe]:
        trial = Trial(recipe, train_text_encoder, batch_size, schedule, FIRST_RATE, tuning_steps)

        def score(rate: float, trial: Trial = trial) -> float:
            runs = itertools.product(range(TUNING_SEEDS), TUNING_SUBJECTS)
            tried = [replace(trial, learning_rate=rate, subject=subject, seed=seed) for seed, subject in runs]
            return statistics.mean(
                point["quality"] for one in journal.results(quality, tried).values() for point in one
            )

        rate, best = trials.tuned_rate(score, FIRST_RATE)
        found.append((best, replace(trial, learning_rate=rate, steps=steps)))
    return max(found, key=lambda pair: pair[0])[1]


def curve(journal: Journal, trial: Trial, seeds: int) -> Curve:
    """Return the trial's cost and its mean quality on the test subjects, at each of its steps."""
    tried = [replace(trial, subject=one, seed=seed) for seed, one in itertools.product(range(seeds), TEST_SUBJECTS)]
    costs = trials.averaged(journal.results(cost, [replace(trial, learning_rate=FIRST_RATE)]).values())
    qualities = trials.averaged(journal.results(quality, tried).values())
    return [spent | gained for spent, gained in zip(costs, qualities, strict=True)]


def verdict(other: Curve, fast: Curve, unit: str) -> str:
    """Describe how much sooner, in `unit`, the fast recipe reaches the other's best quality."""
    best = max(other, key=lambda point: point["quality"][0])
    said = f"The other's best is {best['quality'][0]:.3f}, after {best[unit][0]:.3g} {unit}."
    reached = next((point for point in fast if point["quality"][0] >= best["quality"][0]), None)
    if not reached:
        return f"{said} Fast does not reach it."
    return f"{said} Fast reaches it after {reached[unit][0]:.3g}, {best[unit][0] / reached[unit][0]:.1f} times sooner."


def main() -> None:
    """Print both recipes' curves, with the text encoder trained and frozen."""
    options = trials.parser(__doc__).parse_args()
    journal = Journal(options.results / "practice.jsonl", options.workers)
    summary = {}
    for title, train_text_encoder in (("text encoder trained", True), ("text encoder frozen", False)):
        chosen = {recipe: tuned(journal, recipe, train_text_encoder) for recipe in reversed(CANDIDATES)}
        print(f"\n{title.capitalize()}:", *chosen.values(), sep="\n", flush=True)
        curves = {recipe: curve(journal, trial, options.seeds) for recipe, trial in chosen.items()}
        summary[title] = curves
        trials.print_table(curves, digits=2)
        print(verdict(curves["classic"], curves["fast"], "TFLOP"), flush=True)
    (options.results / "practice.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
