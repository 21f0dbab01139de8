"""What `recipe = "fast"` chooses for a LoRA. docs/fast-recipe.md has the evidence."""

from __future__ import annotations

from nbtrain.core.default_sources import PRACTICE, Default, from_source

SOURCE = "the fast recipe, as measured on google/ddpm-cifar10-32 and the practice model"
OPTIMIZER = "muon"
TEACHER_WEIGHT = 2.0
"""The prior's weight per step. With much less, the subject takes over its class wherever the text encoder is frozen."""
USUAL_PHOTOS = 5
"""The number of photos that is assumed until a job's own are counted."""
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
"""The settings whose defaults depend on the recipe."""
_STEPS_PER_PHOTO = 10
_MOST_STEPS = 1000
_RANK_FROM_PHOTOS = {15: 8, 50: 16}


def applies(recipe: object, method: object) -> bool:
    """Return whether a job with these settings uses the fast recipe, which exists only for LoRAs."""
    return recipe == "fast" and method == "lora"


def defaults(is_practice: bool, photos: int, usual_rank: Default) -> dict[str, Default]:
    """Return the recipe's values. `photos` is 0 until they have been counted."""
    photos = photos or USUAL_PHOTOS
    chosen = from_source(
        SOURCE,
        prior_teacher=True,
        prior_every=4,
        stratified_timesteps=True,
        ema=True,
        learning_rate=4e-4,
        steps=steps_for(photos, is_practice),
    )
    if is_practice:
        chosen |= from_source(PRACTICE, learning_rate=4e-3)
    if least_rank_for(photos) > usual_rank.value:
        chosen |= from_source("the fast recipe, for so many photos", rank=least_rank_for(photos))
    return chosen


def steps_for(photos: int, is_practice: bool) -> int:
    """Return the recipe's number of steps for this many photos."""
    fewest = 140 if is_practice else 250
    return min(_MOST_STEPS, fewest + _STEPS_PER_PHOTO * photos)


def least_rank_for(photos: int) -> int:
    """Return the lowest rank that the recipe uses for this many photos."""
    return max((rank for fewest, rank in _RANK_FROM_PHOTOS.items() if photos >= fewest), default=1)
