"""Compute the learning rate schedule from the step alone, so that it has no state to save."""

from __future__ import annotations

import math

from nbtrain.settings.job import Job

_RESTARTS = 3


def rate_factor(job: Job, done: int, steps: int) -> float:
    """Return the share of the full learning rate for the update that follows `done` others, of `steps` in all."""
    if job.warmup_steps is not None:
        warmup = job.warmup_steps
    elif job.lr_schedule == "constant_with_warmup":
        warmup = math.ceil(steps / 20)
    else:
        warmup = 0
    if done < warmup:
        return (done + 1) / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    match job.lr_schedule:
        case "linear":
            return 1 - progress
        case "polynomial":
            return (1 - progress) ** 2
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "cosine_with_restarts":
            return (1 + math.cos(math.pi * (progress * _RESTARTS % 1))) / 2
        case _:
            return 1.0
