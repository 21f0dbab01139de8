"""Where generated class images are kept. Every job that would make the same pictures shares them."""

from __future__ import annotations

from pathlib import Path

from nbtrain.core.files import cache_folder, digest
from nbtrain.models.base import Base
from nbtrain.settings.job import Job


def prior_folder(base: Base, job: Job, prompt: str, resolution: int) -> Path:
    scheduler = {key: value for key, value in base.configs["scheduler"].items() if not key.startswith("_")}
    screened = base.has_safety_checker and job.safety_checker
    sampler = (job.sample_steps, job.guidance, job.class_guided_share, scheduler)
    is_long = job.caption_tokens > 75 and len(prompt.encode()) > 75
    reading = [(job.clip_skip, job.caption_tokens)] if job.clip_skip or is_long else []
    # The keys of the usual sampler stay as they are, since mirrored runs hold class images under them.
    other_sampler = ["euler"] if job.sampler == "euler" and base.prediction_type != "flow" else []
    key = digest(base.identity, prompt, resolution, sampler, screened, job.quantize, *reading, *other_sampler)
    return cache_folder() / "class-images" / key


def prior_file(folder: Path, index: int) -> Path:
    return folder / f"{index:05}.png"
