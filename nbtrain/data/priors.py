"""Name the cache folder for generated class images. Every job that would make the same pictures shares them."""

from __future__ import annotations

from pathlib import Path

from nbtrain.core.files import cache_folder, digest
from nbtrain.models.base import Base
from nbtrain.settings.job import Job


def prior_folder(base: Base, job: Job, prompt: str, resolution: int) -> Path:
    """Return the folder of a prompt's class images. Its name is a hash of all that decides their pixels."""
    scheduler = {key: value for key, value in base.configs["scheduler"].items() if not key.startswith("_")}
    is_screened = base.has_safety_checker and job.safety_checker
    sampler = (job.sample_steps, job.guidance, job.class_guided_share, scheduler)
    key: list[object] = [base.identity, prompt, resolution, sampler, is_screened, job.quantize]
    # These two join the key only where they matter, since mirrored runs hold class images under the shorter key.
    is_long = job.caption_tokens > 75 and len(prompt.encode()) > 75
    if job.clip_skip or is_long:
        key.append((job.clip_skip, job.caption_tokens))
    if job.sampler != "dpm++" and base.prediction_type != "flow":
        key.append(job.sampler)
    return cache_folder() / "class-images" / digest(*key)


def prior_file(folder: Path, index: int) -> Path:
    """Return the path of the class image with this number."""
    return folder / f"{index:05}.png"
