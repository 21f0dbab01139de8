"""What `recipe = "fast"` chooses for a LoRA. docs/fast-recipe.md has the evidence."""

from __future__ import annotations

from typing import Any

OPTIMIZER = "muon"
TEACHER_WEIGHT = 2.0
"""For each step. With much less, the subject takes over its class wherever the text encoder is frozen."""
USUAL_PHOTOS = 5
"""Assumed until a job's own are counted."""
SETTINGS = (
    "steps",
    "epochs",
    "rank",
    "alpha",
    "optimizer",
    "learning_rate",
    "stratified_timesteps",
    "ema",
    "prior_teacher",
    "prior_every",
    "prior_weight",
    "num_class_images",
)
"""Those whose defaults depend on the recipe."""
_STEPS_PER_PHOTO, _MOST_STEPS = 10, 1000
_RANK_FROM_PHOTOS = {15: 8, 50: 16}


def applies(recipe: object, method: object) -> bool:
    return (recipe, method) == ("fast", "lora")


def values(is_practice: bool) -> dict[str, Any]:
    return {
        "prior_teacher": True,
        "prior_every": 4,
        "stratified_timesteps": True,
        "ema": True,
        "learning_rate": 4e-3 if is_practice else 4e-4,
        "steps": steps_for(USUAL_PHOTOS, is_practice),
    }


def steps_for(photos: int, is_practice: bool) -> int:
    return min(_MOST_STEPS, (140 if is_practice else 250) + _STEPS_PER_PHOTO * photos)


def least_rank_for(photos: int) -> int:
    return max((rank for fewest, rank in _RANK_FROM_PHOTOS.items() if photos >= fewest), default=1)
