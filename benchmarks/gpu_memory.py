"""Compare planned with measured peaks on this machine's NVIDIA card, for every job that is promised to fit.

The models have random weights, so nothing is downloaded. Each job is held to the memory of the card in its row, and to
a T4's attention kernels. It makes class images, trains, previews, saves and samples.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from full_size import random_model

import nbtrain
from nbtrain import events
from nbtrain.core.files import GIB
from nbtrain.planning import hardware
from nbtrain.planning.search import CUDA_CONTEXT_GIB

FP32 = {"precision": "fp32"}
NF4 = {"quantize": "nf4"}
FULL = {"method": "full"}
JOBS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "sd15-4": ("4", "sd15", {}),
    "sd15": ("T4", "sd15", {}),
    "sd15-full-6": ("6", "sd15", FULL | {"optimizer": "adafactor"}),
    "sd15-full-8": ("8", "sd15", FULL),
    "sd15-full": ("T4", "sd15", FULL),
    "sd15-full-text": ("T4", "sd15", FULL | {"train_text_encoder": True}),
    "sd15-full-ema": ("T4", "sd15", FULL | {"ema": True, "gradient_accumulation": 4, "class_prompt": None}),
    "sdxl-8": ("8", "sdxl", {}),
    "sdxl": ("T4", "sdxl", {}),
    "sdxl-full": ("T4", "sdxl", FULL | {"optimizer": "adafactor"}),
    "klein": ("T4", "flux2-klein", {}),
    "klein-fp32": ("T4", "flux2-klein", FP32),
    "klein-1024": ("T4", "flux2-klein", {"resolution": 1024}),
    "klein-1024-fp32": ("T4", "flux2-klein", FP32 | {"resolution": 1024}),
    "flux1": ("T4", "flux1", NF4),
    "flux1-fp32": ("T4", "flux1", NF4 | FP32),
    "z-image": ("T4", "z-image", {}),
    "z-image-1024": ("T4", "z-image", NF4 | {"resolution": 1024}),
    "anima": ("T4", "anima", {}),
    "krea2": ("T4", "krea2", NF4),
    "qwen-image-2.1": ("T4", "qwen-image-2.1", {}),
    "flux3-klein": ("T4", "flux3-klein", {}),
    "klein-9b": ("T4", "flux2-klein-9b", {}),
}
"""Each job's card, model and settings, by its name."""


@dataclass
class Watch:
    """A listener that notes a job's troubles, its last step's time, and its workers' peak RAM."""

    troubles: list[str] = field(default_factory=list)
    step_seconds: float = 0.0
    ram_gib: float = 0.0

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Step):
            self.step_seconds = event.seconds
        if isinstance(event, events.Recovered):
            self.troubles.append(event.text)
        if isinstance(event, events.Notice) and event.code in ("preview_failed", "precision_not_compared"):
            self.troubles.append(event.text)
        for worker in psutil.Process().children():
            with suppress(psutil.Error):
                memory = worker.memory_info()
                # Mapped files are left out, since the system drops their pages when it needs the room.
                self.ram_gib = max(self.ram_gib, (memory.rss - memory.shared) / GIB)


def measure_job(name: str, models: Path, scratch: Path) -> str:
    """Run one job for a few steps, and return its report."""
    card, model, settings = JOBS[name]
    job = nbtrain.Job(
        model=random_model(model, models),
        images=nbtrain.practice_job(scratch).images,
        output=scratch / "run",
        prompt="a photo of sks ball",
        class_prompt="a photo of ball",
        steps=4,
        preview_every=2,
        num_class_images=4,
        sample_steps=2,
        precision="fp16",
        memory_limit=hardware.named(card).free_gib - CUDA_CONTEXT_GIB,
    ).replace(**settings)
    plan = nbtrain.plan(job)
    watch = Watch()
    began = time.monotonic()
    try:
        nbtrain.train(job, watch).sample("a new prompt", 1, on_event=watch)
    except nbtrain.NbtrainError as error:
        watch.troubles.append(f"FAILED: {error} {getattr(error, 'details', '')}")
    nbtrain.release()

    lines = [f"{name} on {card}: {plan.summary}"]
    for stage, measured in measured_peaks(Path(os.environ["PROBE_LOG"])).items():
        planned = ""
        if stage in plan.stages:
            planned = f", planned {plan.stages[stage]:.2f}"
        lines.append(f"  {stage}: {measured:.2f} GiB{planned}")
    lines.append(f"  host RAM: {watch.ram_gib:.2f} GiB, planned {plan.ram_gib:.2f}")
    lines.append(f"  {watch.step_seconds:.2f} s a step, {time.monotonic() - began:.0f} s in all")
    return "\n".join([*lines, *watch.troubles])


def measured_peaks(log: Path) -> dict[str, float]:
    """Return the highest peak that the probe logged in each stage."""
    peaks: dict[str, float] = {}
    for line in log.read_text().splitlines():
        row = json.loads(line)
        peaks[row["stage"]] = max(peaks.get(row["stage"], 0), row["peak_gib"])
    return peaks


def main() -> None:
    """Run the chosen jobs, and print their reports."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default, all")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="where random models are kept")
    options = parser.parse_args()
    if not hardware.nvidia_cards():
        raise SystemExit("This benchmark needs an NVIDIA card.")
    print(hardware.nvidia_cards()[0].name)
    probe = Path(__file__).with_name("card_probe")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(probe), os.environ.get("PYTHONPATH", "")])
    for name in options.jobs or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch, "peaks.jsonl")
            log.touch()
            os.environ["PROBE_LOG"] = str(log)
            os.environ["NBTRAIN_CACHE"] = f"{scratch}/cache"
            print(measure_job(name, options.models, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
