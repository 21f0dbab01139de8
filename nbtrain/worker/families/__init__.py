"""The model families, each in one module that implements `Family`. Their specs are in `core.families`."""

from __future__ import annotations

import pkgutil

from nbtrain.models.base import Base
from nbtrain.settings.job import Job
from nbtrain.worker.families.family import Family
from nbtrain.worker.families.values import TextRules


def open_family(base: Base, job: Job | None = None) -> Family:
    """Return the `Family` for a base model, set up with the job's caption and timestep settings."""
    family: Family = pkgutil.resolve_name(f"{__name__}.{base.spec.implementation}")(base)
    if job:
        family.text_rules = TextRules(job.caption_tokens // 75, job.clip_skip)
        if job.timestep_shift != "scheduler":
            family.timestep_shift = job.timestep_shift
    return family
