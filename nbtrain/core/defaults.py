"""Defaults that depend on a job's other settings."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import FamilySpec
from nbtrain.core.practice import PRACTICE_MARK

# The recipes that diffusers publishes for Stable Diffusion.
_BY_METHOD: dict[str, dict[str, float]] = {
    "lora": {
        "learning_rate": 1e-4,
        "steps": 500,
        "num_class_images": 100,
        "checkpoint_every": 100,
        "checkpoint_minutes": 4.0,
    },
    "full": {
        "learning_rate": 5e-6,
        "steps": 400,
        "num_class_images": 200,
        "checkpoint_every": 0,
        "checkpoint_minutes": 15.0,
    },
}
_SHARED: dict[str, float] = {"rank": 4, "batch_size": 1, "guidance": 7.5, "sample_steps": 20}
_STEPS_WITH_PRIOR = 800
_CLASS_IMAGES_WITH_TEACHER = 16
# The practice model is a two-hundredth of the size, and learns at other rates.
_PRACTICE: dict[str, float] = {"rank": 8, "steps": 400, "num_class_images": 64, "guidance": 3.0, "sample_steps": 12}
_PRACTICE_RATES = {"lora": 3e-3, "full": 2e-4}


def is_practice(model: str) -> bool:
    """Also true for a copy or a fine-tune of the practice model, which keep its mark."""
    try:
        return model == "practice" or PRACTICE_MARK in Path(model, "model_index.json").read_text(encoding="utf-8")
    except (OSError, ValueError):
        return False


def usual_values(job: dict[str, Any], family: FamilySpec | None) -> dict[str, Any]:
    method = job.get("method", "lora")
    values = _SHARED | _BY_METHOD[method] | (family.defaults if family else {})
    if job.get("class_prompt"):
        values["steps"] = _STEPS_WITH_PRIOR
    if is_practice(job.get("model", "")):
        values |= _PRACTICE | {"learning_rate": _PRACTICE_RATES[method]}
    if job.get("prior_teacher"):
        values["num_class_images"] = _CLASS_IMAGES_WITH_TEACHER
    if job.get("optimizer") == "prodigy":
        values["learning_rate"] = 1.0
    return values


def default(name: str) -> Callable[[dict[str, Any]], Any]:
    """A pydantic default factory for the field `name`, given the fields above it. It knows only a preset's family."""
    return lambda job: usual_values(job, FAMILIES.get(job.get("model", "")))[name]
