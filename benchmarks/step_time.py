"""Seconds a step and peak RAM of `nbtrain train`: a LoRA with prior preservation, at full size with random weights."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from full_size import measure, random_model

import nbtrain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="where random models are kept")
    parser.add_argument("--model", default="sd15")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NBTRAIN_CACHE"] = f"{scratch}/cache"
        prompts = {"prompt": "a photo of sks dog", "class_prompt": "a photo of dog"}
        # Two quick class images: their quality has no bearing on a step's cost.
        brief = {"steps": options.steps, "num_class_images": 2, "sample_steps": 2, "preview_every": 0}
        model = random_model(options.model, options.models)
        nbtrain.Job(
            model=model, images=options.photos, output=f"{scratch}/run", device=options.device, **prompts, **brief
        ).save(f"{scratch}/job.toml")
        plan = nbtrain.plan(f"{scratch}/job.toml")
        seconds, peak = measure([sys.executable, "-m", "nbtrain", "train", f"{scratch}/job.toml"])
        log = map(json.loads, Path(scratch, "run/log.jsonl").read_text().splitlines())
        steps = [event["seconds"] for event in log if event["event"] == "Step"]
    print(f"{plan.summary}: {statistics.median(steps):.1f} s a step ({min(steps):.1f} to {max(steps):.1f})")
    print(f"{seconds:.0f} s in all; peak RAM {peak:.1f} GiB, planned {plan.ram_gib:.1f}")


if __name__ == "__main__":
    main()
