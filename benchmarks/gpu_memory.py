"""Compare predicted with measured peaks on this machine's NVIDIA card, for every job that is promised to fit.

The models have random weights, so nothing is downloaded. Each job is held to the memory of the card in its row.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from full_size import random_model

import nbtrain
from nbtrain import events
from nbtrain.planning import hardware
from nbtrain.planning.search import CUDA_CONTEXT_GIB

JOBS: list[tuple[str, str, dict[str, Any]]] = [
    ("4", "sd15", {}),
    ("T4", "sd15", {}),
    ("8", "sd15", {"method": "full"}),
    ("T4", "sd15", {"method": "full"}),
    ("T4", "sd15", {"method": "full", "train_text_encoder": True}),
    ("T4", "sd15", {"method": "full", "ema": True, "gradient_accumulation": 4, "class_prompt": None}),
    ("8", "sdxl", {}),
    ("T4", "sdxl", {}),
    *(
        ("T4", model, settings | {"precision": precision})
        for model, settings in (
            ("flux2-klein", {}),
            ("flux2-klein", {"resolution": 1024}),
            ("flux1", {"quantize": "nf4"}),
            ("z-image", {}),
            ("z-image", {"resolution": 1024, "quantize": "nf4"}),
            ("anima", {}),
            ("krea2", {"quantize": "nf4"}),
            ("sdxl", {"method": "full", "optimizer": "adafactor"}),
        )
        for precision in ("fp16", "fp32")
    ),
]


def main() -> None:
    """Train each job for a few steps, and print its peaks and any trouble that it met."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="where random models are kept")
    options = parser.parse_args()
    if not hardware.nvidia_cards():
        raise SystemExit("This benchmark needs an NVIDIA card.")
    print(hardware.nvidia_cards()[0].name)
    for card, model, settings in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["NBTRAIN_CACHE"] = f"{scratch}/cache"
            job = nbtrain.Job(
                model=random_model(model, options.models),
                images=nbtrain.practice_job(scratch).images,
                output=f"{scratch}/run",
                prompt="a photo of sks ball",
                class_prompt="a photo of ball",
                steps=4,
                num_class_images=4,
                sample_steps=2,
                precision="fp16",
                memory_limit=hardware.named(card).free_gib - CUDA_CONTEXT_GIB,
            ).replace(**settings)
            log: list[events.Event] = []
            predicted = nbtrain.plan(job).peak_gib
            nbtrain.train(job, log.append)
        steps = [event for event in log if isinstance(event, events.Step)]
        measured = max(step.peak_gib or 0 for step in steps)
        trouble = []
        for event in log:
            is_failure = isinstance(event, events.Notice) and "failed" in event.text
            if is_failure or isinstance(event, events.Recovered):
                trouble.append(event.text)
        print(
            f"{model} {settings} on {card}: predicted {predicted:.2f} GiB, measured {measured:.2f},"
            f" {steps[-1].seconds:.2f} s a step",
            *trouble,
            flush=True,
        )


if __name__ == "__main__":
    main()
