"""Measure nbtrain's overheads: the wait before the first step, the dashboard, events and checkpoints."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

import nbtrain
from nbtrain import events

IMPORTS = {
    "import torch, diffusers": "import torch, diffusers",
    "... and its UNet, which diffusers imports lazily": "import torch; from diffusers import UNet2DConditionModel",
}
# Everything between two steps' own clocks is overhead: events, saves, and waiting for the listener.
CELL = """
import time, nbtrain
from nbtrain_widgets import Dashboard
dashboard, steps, drawing = Dashboard(), [], []
def listen(event):
    began = time.perf_counter()
    dashboard(event)
    if isinstance(event, nbtrain.events.Step):
        steps.append((began, event.seconds))
    drawing.append((time.perf_counter() - began) * bool(steps))
nbtrain.train(nbtrain.practice_job("demo").replace(preview_every=0), listen)
whole = steps[-1][0] - steps[0][0]
between = whole - sum(seconds for _, seconds in steps[1:])
print(f"{len(steps)} steps in {whole:.1f} s: events and checkpoints {between / whole:.2%}", end=", ")
print(f"the dashboard {sum(drawing) / whole:.2%}, in the kernel")
"""


def import_seconds(code: str) -> float:
    """Return how long a fresh Python takes to run some imports."""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"{code}; import os; os._exit(0)"], check=True, capture_output=True)
    return time.perf_counter() - began


def first_step_seconds(job: nbtrain.Job) -> float:
    """Train, and return the seconds until the first step was reported."""
    stepped = []

    def listen(event: events.Event) -> None:
        if isinstance(event, events.Step):
            stepped.append(time.perf_counter())

    began = time.perf_counter()
    nbtrain.train(job, listen)
    return stepped[0] - began


def main() -> None:
    """Print the start-up times, and then the overheads of a job in a real kernel."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = nbtrain.practice_job(scratch).replace(steps=1, preview_every=0)
        first_step_seconds(job)  # warms the caches
        seconds: dict[str, list[float]] = {name: [] for name in [*IMPORTS, "train, to the end of the first step"]}
        for turn in range(options.turns):
            times = [
                *map(import_seconds, IMPORTS.values()),
                first_step_seconds(job.replace(output=f"{scratch}/{turn}")),
            ]
            for each, taken in zip(seconds.values(), times, strict=True):
                each.append(taken)
        for name, each in seconds.items():
            print(f"{name}: {statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})", flush=True)
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
        NotebookClient(notebook, timeout=900, resources={"metadata": {"path": Path(scratch)}}).execute()
        print(*(output.text for output in notebook.cells[0].outputs if output.output_type == "stream"), sep="", end="")


if __name__ == "__main__":
    main()
