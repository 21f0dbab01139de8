"""The learning rate as a pure function of the update's number, so that it has no state to save or to skew."""

from __future__ import annotations

import math

from nbtrain.settings.job import Job

_RESTARTS = 3


def rate_factor(job: Job, done: int) -> float:
    """The share of the full learning rate for the update that follows `done` others."""
    default_warmup = math.ceil(job.steps / 20) if job.lr_schedule == "constant_with_warmup" else 0
    warmup = default_warmup if job.warmup_steps is None else job.warmup_steps
    if done < warmup:
        return (done + 1) / warmup
    progress = (done - warmup) / max(1, job.steps - warmup)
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
