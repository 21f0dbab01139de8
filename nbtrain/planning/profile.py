"""Profiles: an architecture's memory and FLOPs as formulas, which `fit` derives from traces. Imports no torch."""

from __future__ import annotations

import functools
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nbtrain.core.families.catalog import PRESETS
from nbtrain.core.files import cache_folder, digest, read_json
from nbtrain.core.job import Job
from nbtrain.models.base import Base

Formula = dict[str, float]
"""A sum of terms. Each key spells the factors: m for images in a pass, p for latent pixels, r for rank."""
Profile = dict[str, Any]

SHIPPED = Path(__file__).with_name("profiles")
# The settings that decide tensor shapes, with the value that each has when a config leaves it out.
_SHAPE_SETTINGS = {
    "block_out_channels": None,
    "down_block_types": None,
    "up_block_types": None,
    "layers_per_block": 2,
    "transformer_layers_per_block": 1,
    "cross_attention_dim": None,
    "attention_head_dim": None,
    "use_linear_projection": False,
    "latent_channels": 4,
    "hidden_size": None,
    "intermediate_size": None,
    "num_hidden_layers": None,
    "vocab_size": None,
    "max_position_embeddings": 77,
    "num_layers": None,
    "num_single_layers": None,
    "num_attention_heads": None,
    "joint_attention_dim": None,
    "d_model": None,
    "d_ff": None,
}


def evaluate(formula: Formula, m: float = 1, p: float = 1, r: float = 1) -> float:
    values = {"m": m, "p": p, "r": r}
    return sum(coefficient * math.prod(map(values.__getitem__, term)) for term, coefficient in formula.items())


def architecture(base: Base) -> str:
    parts = base.spec.weighted_parts
    return digest([[base.configs[part].get(name, usual) for name, usual in _SHAPE_SETTINGS.items()] for part in parts])


def variant(job: Job, precision: str) -> str:
    trained = "full" if job.method == "full" else job.targets + " dora" * job.dora
    return f"{trained} {width(precision)}"


def width(precision: str) -> str:
    return "fp32" if precision == "fp32" else "half"


def cached_file(base: Base) -> Path:
    return cache_folder() / "profiles" / f"{digest(architecture(base), version('nbtrain'))}.json"


def find(job: Job, base: Base, precision: str) -> Profile | None:
    """The shipped profile, or one that was traced on this machine."""
    wanted = architecture(base)
    for preset in sorted(PRESETS, key=lambda preset: (preset != job.model, preset != base.family)):
        if _shipped(preset)["architecture"] == wanted:
            return _shipped(preset)
    file = cached_file(base)
    traced = read_json(file) if file.exists() else {}
    return traced if variant(job, precision) in traced else None


@functools.cache
def _shipped(preset: str) -> Profile:
    return dict(read_json(SHIPPED / f"{preset}.json"))
