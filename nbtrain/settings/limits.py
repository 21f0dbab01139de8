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


def require_within_limits(job: Job) -> None:
    texts = [text for one in job.all_concepts for text in (one.prompt, one.class_prompt) if text]
    amounts = {
        "repeats": (max((concept.repeats for concept in job.all_concepts), default=1), MOST_PHOTOS_IN_AN_EPOCH),
        "batch_size times gradient_accumulation": (job.batch_size * job.gradient_accumulation, MOST_PHOTOS_IN_A_STEP),
        "micro_batch": (0 if job.micro_batch == "auto" else job.micro_batch, 2 * MOST_PHOTOS_IN_A_STEP),
        "num_class_images": (job.num_class_images if job.generate_class_images else 0, MOST_CLASS_IMAGES),
        "steps": (job.steps, MOST_STEPS),
        "epochs": (job.epochs or 0, MOST_STEPS),
        "warmup_steps": (job.warmup_steps or 0, MOST_STEPS),
        "prompt's length": (
            max(map(len, [*texts, *job.preview_prompts, job.preview_negative_prompt or ""]), default=0),
            MOST_CAPTION_CHARACTERS,
        ),
    }
    for name, (amount, most) in amounts.items():
        if amount > most:
            setting = name.split()[0].removesuffix("'s")
            raise UserError.about(setting, f"{name} is over the limit of {most:,}. Lower it.", "over_the_limit")
