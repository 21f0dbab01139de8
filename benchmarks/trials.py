"""Run the quality benchmarks' trials in parallel, with a journal that lets a long benchmark resume."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

Point = dict[str, float]
"""What was measured after some number of steps."""
Curve = list[dict[str, tuple[float, float]]]
"""For each point: every measure's mean and standard error."""
RESULTS = Path("runs/quality")


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that all quality benchmarks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS, help="trials found here are not run again")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="each has one thread")
    parser.add_argument("--seeds", type=int, default=3)
    return parser


class Journal:
    """A file of finished trials, and a pool of processes that runs the others."""

    def __init__(self, file: Path, workers: int) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        os.environ["OMP_NUM_THREADS"] = "1"
        self.file = file
        self.pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        self.known: dict[str, list[Point]] = {}
        if file.exists():
            for row in map(json.loads, file.read_text().splitlines()):
                self.known[row["trial"]] = row["points"]

    def results(self, measure: Callable[[Any], list[Point]], trials: Iterable[Any]) -> dict[Any, list[Point]]:
        """Return `measure(trial)` for each trial, running only those not in the journal.

        Trials are frozen dataclasses.
        """
        names = {trial: f"{measure.__name__} {asdict(trial)}" for trial in trials}
        running = {self.pool.submit(measure, trial): name for trial, name in names.items() if name not in self.known}
        for future in as_completed(running):
            self.known[running[future]] = future.result()
            with self.file.open("a") as journal:
                print(json.dumps({"trial": running[future], "points": future.result()}), file=journal)
        return {trial: self.known[name] for trial, name in names.items()}


def tuned_rate(score: Callable[[float], float], first: float) -> tuple[float, float]:
    """Return the best rate and its score. The rate is halved and doubled until neither neighbour is better."""
    scores = {first: score(first)}
    best = first
    while untried := [rate for rate in (best / 2, best * 2) if rate not in scores]:
        scores |= {rate: score(rate) for rate in untried}
        best = max(scores, key=scores.__getitem__)
    return best, scores[best]


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and its standard error, which is 0 for a single value."""
    if len(values) == 1:
        return statistics.mean(values), 0.0
    return statistics.mean(values), statistics.stdev(values) / len(values) ** 0.5


def averaged(results: Iterable[list[Point]]) -> Curve:
    """Return the mean and standard error of every measure, over several runs' points."""
    return [
        {name: mean_and_error([point[name] for point in same]) for name in same[0]}
        for same in zip(*results, strict=True)
    ]


def print_table(curves: dict[str, Curve], digits: int) -> None:
    """Print the curves as one Markdown table."""
    names = list(next(iter(curves.values()))[0])
    print("", " | ".join(["", "recipe", *names, ""]).strip(), "|---" * (len(names) + 1) + "|", sep="\n")
    for label, curve in curves.items():
        for point in curve:
            cells = [
                f"{mean:.{digits}f} ± {error:.{digits}f}" if error else f"{mean:.4g}" for mean, error in point.values()
            ]
            print(" | ".join(["", label, *cells, ""]).strip(), flush=True)
