"""Measure how near to its `minutes` a job on the practice model ends, from cold caches and on the real clock."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from typing import Any

import nbtrain
from nbtrain import events

JOBS: dict[str, dict[str, Any]] = {
    "the demo": {},
    "fast": {"recipe": "fast", "learning_rate": 4e-3, "batch_size": 1},
    "a preview every 20 steps": {"preview_every": 20},
    "a full fine-tune": {"method": "full", "learning_rate": 2e-4},
}


def measure(settings: dict[str, Any], minutes: float) -> str:
    """Train one job, and return its steps and how far its time is from the budget."""
    times: dict[type, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NBTRAIN_CACHE"] = f"{scratch}/cache"
        job = nbtrain.practice_job(scratch).replace(minutes=minutes, **settings)
        began = time.monotonic()
        run = nbtrain.train(job, lambda event: times.setdefault(type(event), time.monotonic() - began))
        error = (time.monotonic() - began) / 60 / minutes - 1
        return f"{run.step} steps, fixed after {times[events.LengthFixed]:.0f} s, {error:+.1%} from the budget"


def main() -> None:
    """Print a line for each job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    options = parser.parse_args()
    for name, settings in JOBS.items():
        print(f"{name}: {measure(settings, options.minutes)}", flush=True)


if __name__ == "__main__":
    main()
