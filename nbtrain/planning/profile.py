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
    """Return a formula's value for `m` images of `p` latent pixels, at rank `r`, with text of this many `chunks`."""
    factors = {"m": m, "p": p, "r": r}
    terms = []
    for letters, coefficient in formula.items():
        term = coefficient * math.prod(factors[letter] for letter in letters)
        # What grows with the images and not with their pixels is their text, which was traced as one chunk.
        if "m" in letters and "p" not in letters:
            term *= chunks
        terms.append(term)
    return sum(terms)


def architecture(base: Base) -> str:
    """Return a hash that is equal for models whose tensors have the same shapes, and which so share a profile."""
    return digest(base.spec.shapes(base.configs))


def variant(job: Job, mode: str) -> str:
    """Return the key of the job's kind of training in a profile, such as "attention half" or "full fp32"."""
    if not job.training_method.has_frozen_base:
        return f"{job.method} {width(mode)}"
    if job.dora:
        return f"{targets(job)} dora {width(mode)}"
    return f"{targets(job)} {width(mode)}"


def targets(job: Job) -> str:
    """Return the traced choice of `targets` that stands for the job's layers."""
    return "all" if job.conv_rank else job.targets


def width(mode: str) -> str:
    """Return a precision's name in a profile, where fp16 and bf16 are both "half"."""
    if mode in ("fp32", "mixed"):
        return mode
    return "half"


def cached_file(base: Base) -> Path:
    """Return where the cache keeps a profile that was traced on this machine."""
    return cache_folder() / "profiles" / f"{digest(architecture(base), version('nbtrain'), _FORM)}.json"


def find(job: Job, base: Base, mode: str) -> Profile | None:
    """Return the shipped profile of the model's architecture, or one traced on this machine, or None."""
    wanted = architecture(base)
    # The likeliest presets come first, so that few files are read.
    for preset in sorted(ARCHITECTURES, key=lambda preset: (preset != job.model, preset != base.family)):
        if _shipped(preset)["architecture"] == wanted:
            return _shipped(preset)
    file = cached_file(base)
    if file.exists():
        traced = read_json(file)
        if variant(job, mode) in traced:
            return traced
    return None


@functools.cache
def _shipped(preset: str) -> Profile:
    return dict(read_json(SHIPPED / f"{preset}.json"))
