"""Print the planner's answers for the promised jobs, its predictions beside published figures, and its speed."""

from __future__ import annotations

import time
from typing import Any

from gpu_memory import JOBS

import nbtrain
from nbtrain.worker.profiling.trace import trace_stages, trace_step

_ADAPTER = {"rank": 16, "targets": "attention", "precision": "bf16"}
_FULL = {"method": "full", "class_prompt": "a dog", "precision": "fp16", "optimizer": "adamw8bit", "micro_batch": 2}
# SimpleTuner's are tensor peaks on an L40S, and its SDXL adapter is a LoKr. ShivamShrirao's T4 figures name no meter.
PUBLISHED: list[tuple[str, dict[str, Any], float]] = [
    ("sd15", _ADAPTER | {"gradient_checkpointing": False}, 2.83),
    ("sd15", _ADAPTER | {"gradient_checkpointing": True}, 1.93),
    ("sdxl", _ADAPTER | {"gradient_checkpointing": False}, 12.98),
    ("sdxl", _ADAPTER | {"gradient_checkpointing": True}, 6.48),
    ("sd15", _FULL | {"gradient_checkpointing": False}, 11.17),
    ("sd15", _FULL | {"gradient_checkpointing": True}, 9.92),
    # peft's comparison gives reserved memory on an L40S; FLUX.1's is from Hugging Face's QLoRA post, on a 4090.
    ("flux2-klein", {"rank": 32, "targets": "all", "batch_size": 2, "gradient_checkpointing": True}, 9.97),
    ("flux1", {"rank": 4, "quantize": "nf4", "resolution": 624, "gradient_checkpointing": True}, 9),
]


def main() -> None:
    """Plan and trace each job, and print the results."""
    seconds = []

    def plan(gpu: str, **settings: Any) -> nbtrain.Plan:
        began = time.perf_counter()
        planned = nbtrain.plan(nbtrain.Job(images="photos", output="run", **settings), gpu)
        assert planned.advice
        seconds.append(time.perf_counter() - began)
        return planned

    for card, model, settings in JOBS.values():
        planned = plan(card, model=model, **{"class_prompt": "a dog"} | settings)
        recomputed = planned.estimate.recomputed_share(planned.setup)
        print(f"{model} {settings}: {planned.summary}")
        print(
            f"  fits {planned.fits}; step {planned.peak_gib:.2f}, any stage {max(planned.stages.values()):.2f} GiB",
            end="",
        )
        print(f"; RAM {planned.ram_gib:.1f} GiB; {recomputed:.0%} recomputed")
        base = planned.planner.base
        if base.spec.has_large_text_encoder:
            traces = {"training": trace_step(planned.job, base, planned.setup)}
            traces |= trace_stages(planned.job, base, planned.setup)
            print("  traced:", *(f"{name} {peak:.2f} ({planned.stages[name]:.2f})" for name, peak in traces.items()))
    for model, settings, published in PUBLISHED:
        planned = plan("L40S", model=model, **settings)
        traced = trace_step(planned.job, planned.planner.base, planned.setup)
        print(f"{model} {settings}: predicted {planned.peak_gib:.2f}, traced {traced:.2f}, published {published}")
    plan("4", model="sdxl", method="full", ema=True, batch_size=4)  # nothing near it fits, so the search is long
    print("milliseconds:", *(f"{1000 * each:.0f}" for each in seconds))


if __name__ == "__main__":
    main()
