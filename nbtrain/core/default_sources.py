"""`Default`, and the sources that nbtrain's defaults come from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Default:
    """The value that a setting has when the job leaves it out, and why."""

    value: Any
    reason: str


def from_source(source: str, **values: Any) -> dict[str, Default]:
    """Return defaults that all come from one source."""
    return {name: Default(value, source) for name, value in values.items()}


DIFFUSERS_DREAMBOOTH = "diffusers' DreamBooth examples"
DIFFUSERS_PAIRS = "diffusers' InstructPix2Pix example"
DIFFUSERS_PIPELINE = "the model's pipeline in diffusers"
MUSUBI = "musubi-tuner's guide to the model"
MODEL_CARD = "the model's card"
PRACTICE = "tuned on the practice model"
NO_EFFECT_ON_WEIGHTS = "nbtrain's choice, which does not change the weights"
