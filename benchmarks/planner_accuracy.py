"""Compare the planner's predicted peaks with traces of the real step, for random configurations.

The profiles are fitted at batch sizes, resolutions and ranks that are primes of 13 or more, so none of these was used.
"""

from __future__ import annotations

import argparse
import random
from dataclasses import replace
from typing import Any

import nbtrain
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.data.text_load import TextLoad
from nbtrain.models.describe import describe
from nbtrain.planning.plan import Plan
from nbtrain.settings.job import ModelJob
from nbtrain.worker.profiling.trace import trace_step

SIDES = {
    "sd15": (384, 512, 640, 768),
    "sd21": (512, 768),
    "sdxl": (768, 1024),
    "flux2-klein": (512, 1024),
    "flux1": (512, 768),
    "z-image": (512, 1024),
    "anima": (512, 1024),
    "krea2": (512, 768),
}


def configuration(rng: random.Random, model: str) -> dict[str, Any]:
    """Return random settings that are valid for `model`."""
    settings = {
        "model": model,
        "method": rng.choice(["lora", "lora", "full"]),
        "resolution": rng.choice(SIDES[model]),
        "class_prompt": rng.choice([None, "a dog"]),
        "batch_size": rng.choice([1, 1, 2, 4]),
        "gradient_accumulation": rng.choice([1, 1, 4]),
        "micro_batch": rng.choice([1, 2, 4]),
        "gradient_checkpointing": rng.choice([False, True, round(rng.random(), 2)]),
        "precision": rng.choice(["fp16", "fp16", "bf16", "fp32"]),
        "optimizer": rng.choice(["adamw", "adamw8bit"]),
        "train_text_encoder": rng.random() < 0.3,
        "ema": rng.random() < 0.3,
        "offload_ema": rng.random() < 0.5,
        "offload_optimizer": rng.random() < 0.25,
    }
    adapter = {
        "rank": rng.choice([4, 16, 64, 128]),
        "targets": rng.choice(["attention", "attention_ff", "all"]),
        "dora": rng.random() < 0.15,
        "quantize": rng.choice(["none", "none", "nf4"]),
    }
    if not FAMILIES[model].trains_whole:
        settings |= {"method": "lora", "train_text_encoder": False}
    if settings["method"] == "full" and rng.random() < 0.5:
        settings |= {"optimizer": "adafactor", "micro_batch": 1, "offload_optimizer": False}
    if settings["method"] == "lora":
        settings |= adapter
    return settings


def main() -> None:
    """Print each prediction's error, and exit with 1 if any is over 3% too low or 10% too high."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", default=list(SIDES))
    parser.add_argument("--chunks", type=int, default=1, help="of 75 tokens or pieces of 32, in the longest caption")
    parser.add_argument("--kohya", action="store_true", help="LoRAs on kohya's layers, or with a conv_rank")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    errors = []
    for index in range(options.count):
        settings = configuration(rng, options.models[index % len(options.models)])
        if options.kohya:
            settings |= {"method": "lora", "targets": "kohya"}
            if FAMILIES[settings["model"]].convolution_targets and rng.random() < 0.7:
                settings |= {
                    "conv_rank": rng.choice([2, 8, 32]),
                    "targets": rng.choice(["attention", "kohya", "kohya"]),
                }
        job = ModelJob(**settings)
        plan = Plan(replace(nbtrain.plan(job, gpu="H100").planner, texts=TextLoad(chunks=options.chunks)))
        traced = trace_step(job, describe(job), plan.setup, options.chunks)
        errors.append(plan.peak_gib / traced - 1)
        shown = " ".join(name if value is True else f"{name}={value}" for name, value in settings.items() if value)
        print(f"{errors[-1]:+6.1%}  predicted {plan.peak_gib:6.2f}  traced {traced:6.2f} GiB  {shown}", flush=True)
    mean = sum(map(abs, errors)) / len(errors)
    print(f"{len(errors)} configurations: from {min(errors):+.1%} to {max(errors):+.1%}, {mean:.1%} off on average")
    raise SystemExit(min(errors) < -0.03 or max(errors) > 0.1)


if __name__ == "__main__":
    main()
