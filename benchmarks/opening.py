"""Measure how long a run with 10 GiB of files takes to open, on the machine that wrote it and on a fresh one."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import nbtrain
from nbtrain.runs import checkpoints
from nbtrain.runs.history import History

GIB = 10
_OPEN = """
import sys, time, nbtrain
nbtrain.Run
began = time.perf_counter()
run = nbtrain.Run(sys.argv[1])
run.steps, run.finished, repr(run)
print(len(run.steps), "steps in", f"{time.perf_counter() - began:.2f} s")
"""


def grow(run: Path, count: int) -> None:
    """Add checkpoints of filler to a real run."""
    history = History([run])
    state = history.all_checkpoints[-1].state
    size = GIB * 2**30 // count

    def write(folder: Path) -> dict[str, object]:
        for index, start in enumerate(range(0, size, 2**28)):
            save_file({"a": np.ones(min(2**28, size - start), np.uint8)}, folder / f"weights-{index:03}.safetensors")
        return dict(state)

    for step in range(2, count + 2):
        checkpoints.publish(run, step, write, print)


def main() -> None:
    """Print the time to open runs with few and with many checkpoints."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, nargs="+", default=[2, 20, 500])
    for count in parser.parse_args().checkpoints:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["NBTRAIN_CACHE"] = f"{scratch}/cache"
            job = nbtrain.practice_job(scratch).replace(steps=1, class_prompt=None, preview_every=0)
            grow(nbtrain.train(job, lambda event: None).path, count)
            for machine in ("cache", "fresh"):
                environment = os.environ | {"NBTRAIN_CACHE": f"{scratch}/{machine}"}
                print(f"{count} checkpoints, {machine}:", end=" ", flush=True)
                subprocess.run([sys.executable, "-c", _OPEN, job.output], env=environment, check=True)


if __name__ == "__main__":
    main()
