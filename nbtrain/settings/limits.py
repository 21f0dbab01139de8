"""Limits far above what real jobs need, and below what would take the machine down.

They are checked before any work, and not by `Job` itself, so that every stored job still opens.
"""

from __future__ import annotations

from nbtrain.core.errors import UserError
from nbtrain.settings.job import Job

MOST_CAPTION_CHARACTERS = 100_000
MOST_PHOTOS_IN_AN_EPOCH = 5_000_000
MOST_PHOTOS_IN_A_STEP = 65_536
MOST_CLASS_IMAGES = 200_000
MOST_STEPS = 10**9
MOST_MINUTES = 100_000


def require_within_limits(job: Job) -> None:
    """Raise a `UserError` with the code `over_the_limit` for the first setting that is too large."""
    texts = [*job.preview_prompts, job.preview_negative_prompt or ""]
    for concept in job.all_concepts:
        _require("repeats", concept.repeats, MOST_PHOTOS_IN_AN_EPOCH)
        texts += [concept.prompt or "", concept.class_prompt or ""]
    photos = job.batch_size * job.gradient_accumulation
    _require("batch_size", photos, MOST_PHOTOS_IN_A_STEP, label="batch_size times gradient_accumulation")
    if job.micro_batch != "auto":
        _require("micro_batch", job.micro_batch, 2 * MOST_PHOTOS_IN_A_STEP)
    if job.generate_class_images:
        _require("num_class_images", job.num_class_images, MOST_CLASS_IMAGES)
    _require("steps", job.steps, MOST_STEPS)
    _require("epochs", job.epochs or 0, MOST_STEPS)
    _require("minutes", job.minutes or 0, MOST_MINUTES)
    _require("warmup_steps", job.warmup_steps or 0, MOST_STEPS)
    _require("prompt", max(map(len, texts)), MOST_CAPTION_CHARACTERS, label="prompt's length")


def _require(setting: str, amount: float, most: int, label: str = "") -> None:
    if amount > most:
        message = f"{label or setting} is over the limit of {most:,}. Lower it."
        raise UserError.about(setting, message, "over_the_limit")
