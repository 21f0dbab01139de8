"""Choose how often to preview, so that previews are at most a tenth of a job's work."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from nbtrain.core.default_sources import Default
from nbtrain.settings.objectives.catalog import objective_for

VALIDATION_DRAWS = 8
"""The forward passes for the validation loss, which comes with every preview."""
PREVIEWED_PAIRS = 2
_MOST_SHARE = Fraction(1, 10)  # not a float, since a setting's size has not been checked yet
_ROUND_NUMBER = 100
_PASSES_IN_A_STEP = 2  # the backward pass through a frozen base costs about as much as the forward one


def default_spacing(values: Mapping[str, Any], has_prior: bool) -> Default:
    """Return the default of `preview_every` for a job's other `values`. Work is counted in forward passes."""
    pictures = Fraction(values["batch_size"] * values.get("gradient_accumulation", 1))
    if has_prior:
        pictures += pictures / values["prior_every"]
    training = values["steps"] * pictures * _PASSES_IN_A_STEP

    sampling = preview_count(values) * values["sample_steps"]
    if values["guidance"] > 1:
        sampling *= 2
    room = training * _MOST_SHARE / (1 - _MOST_SHARE)
    previews = max(1, room // (sampling + VALIDATION_DRAWS))  # the last step always has one
    spacing = math.ceil(Fraction(values["steps"], previews * _ROUND_NUMBER)) * _ROUND_NUMBER
    return Default(spacing, "so that previews are at most a tenth of the work")


def preview_count(values: Mapping[str, Any]) -> int:
    """Return the number of pictures in one preview of a job with these `values`."""
    if values.get("preview_prompts"):
        return len(values["preview_prompts"])
    if objective_for(values).has_right_answers:
        return PREVIEWED_PAIRS
    subjects = len(values.get("concepts", ()))
    if values.get("images"):
        subjects += 1
    return max(1, subjects)
