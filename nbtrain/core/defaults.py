"""Defaults that depend on a job's other settings."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbtrain.core import fast_recipe, pairs
from nbtrain.core.families.catalog import HUB_PRESETS
from nbtrain.core.families.spec import FamilySpec
from nbtrain.core.methods import METHODS
from nbtrain.core.practice import PRACTICE_MARK

_SHARED: dict[str, Any] = {
    "lr_schedule": "constant",
    "caption_dropout": 0.0,
    "source_dropout": 0.0,
    "rank": 4,
    "batch_size": 1,
    "guidance": 7.5,
    "sample_steps": 20,
    "prior_teacher": False,
    "prior_every": 1,
    "stratified_timesteps": False,
    "ema": False,
}
_STEPS_WITH_PRIOR = 800
_CLASS_IMAGES_WITH_TEACHER = 16
# The practice model is a two-hundredth of the size, and learns at other rates.
_PRACTICE: dict[str, float] = {"rank": 8, "steps": 400, "num_class_images": 64, "guidance": 3.0, "sample_steps": 12}


def is_practice(model: str) -> bool:
    """Also true for a copy or a fine-tune of the practice model, which keep its mark."""
    try:
        return model == "practice" or PRACTICE_MARK in Path(model, "model_index.json").read_text(encoding="utf-8")
    except (OSError, ValueError):
        return False


def usual_values(job: dict[str, Any], family: FamilySpec | None) -> dict[str, Any]:
    method = METHODS[job.get("method", "lora")]
    values = _SHARED | method.defaults | (family.defaults_for(job.get("model", "")) if family else {})
    if any(dict(owner).get("class_prompt") for owner in (job, *job.get("concepts", ()))):
        values["steps"] = _STEPS_WITH_PRIOR
    if practises := is_practice(job.get("model", "")):
        values |= _PRACTICE | {"learning_rate": method.practice_rate}
    if is_fast := fast_recipe.applies(job.get("recipe"), method.name):
        values |= fast_recipe.values(practises)
    if pairs.are_wanted(job):
        values |= pairs.values(job, family.source_as if family else None, practises)
    every = job.get("prior_every", 1)
    values["prior_weight"] = fast_recipe.TEACHER_WEIGHT * every if is_fast and job.get("prior_teacher") else every**0.5
    if job.get("prior_teacher"):
        values["num_class_images"] = 0 if is_fast else _CLASS_IMAGES_WITH_TEACHER
    if job.get("optimizer") == "prodigy":
        values["learning_rate"] = 1.0
    return values


def default(name: str) -> Callable[[dict[str, Any]], Any]:
    """A pydantic default factory for the field `name`, given the fields above it. It knows only a preset's family."""

    def value(job: dict[str, Any]) -> Any:
        preset = HUB_PRESETS.get(job.get("model", ""))
        return usual_values(job, preset.spec if preset else None)[name]

    return value
