"""Profiles: an architecture's memory and FLOPs as formulas, which `fit` derives from traces. Imports no torch."""

from __future__ import annotations

import functools
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nbtrain.core.families.catalog import ARCHITECTURES
from nbtrain.core.files import cache_folder, digest, read_json
from nbtrain.models.base import Base
from nbtrain.settings.job import Job

Formula = dict[str, float]
"""A sum of terms. Each key spells the factors: m for images in a pass, p for latent pixels, r for rank."""
Profile = dict[str, Any]

SHIPPED = Path(__file__).with_name("profiles")
_FORM = 2  # raise it when a profile gains a figure, so that cached ones are traced again


def evaluate(formula: Formula, m: float = 1, p: float = 1, r: float = 1, chunks: int = 1) -> float:
    """What grows with the images and not with their pixels is their text, which was traced as one chunk."""
    values = {"m": m, "p": p, "r": r}
    return sum(
        coefficient * math.prod(map(values.__getitem__, term)) * (chunks if "m" in term and "p" not in term else 1)
        for term, coefficient in formula.items()
    )


def architecture(base: Base) -> str:
    return digest(base.spec.shapes(base.configs))


def variant(job: Job, mode: str) -> str:
    if not job.training_method.has_frozen_base:
        return f"{job.method} {width(mode)}"
    return f"{targets(job)} dora {width(mode)}" if job.dora else f"{targets(job)} {width(mode)}"


def targets(job: Job) -> str:
    """The traced choice that stands for the job's layers."""
    return "all" if job.conv_rank else job.targets


def width(mode: str) -> str:
    return mode if mode in ("fp32", "mixed") else "half"


def cached_file(base: Base) -> Path:
    return cache_folder() / "profiles" / f"{digest(architecture(base), version('nbtrain'), _FORM)}.json"


def find(job: Job, base: Base, mode: str) -> Profile | None:
    """The shipped profile, or one that was traced on this machine."""
    wanted = architecture(base)
    for preset in sorted(ARCHITECTURES, key=lambda preset: (preset != job.model, preset != base.family)):
        if _shipped(preset)["architecture"] == wanted:
            return _shipped(preset)
    file = cached_file(base)
    traced = read_json(file) if file.exists() else {}
    return traced if variant(job, mode) in traced else None


@functools.cache
def _shipped(preset: str) -> Profile:
    return dict(read_json(SHIPPED / f"{preset}.json"))
