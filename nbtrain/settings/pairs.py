"""What a job that learns from pairs has by default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtrain.core.default_sources import DIFFUSERS_PAIRS, PRACTICE, Default, from_source

# InstructPix2Pix's guidance relies on these.
WITH_SOURCE_CHANNELS = from_source(DIFFUSERS_PAIRS, caption_dropout=0.05, source_dropout=0.05)
FOR_THE_WHOLE_MODEL = {
    **from_source(DIFFUSERS_PAIRS, learning_rate=5e-5),
    **from_source("ai-toolkit's example configs", steps=2000),
    **from_source("hollowstrawberry's notebook for SD1.5", batch_size=2),
    **from_source("TheLastBen's full fine-tune", lr_schedule="linear"),
}
_FOR_THE_WHOLE_PRACTICE_MODEL = from_source(
    PRACTICE, steps=1000, batch_size=4, learning_rate=2e-3, stratified_timesteps=True, checkpoint_every=250
)
_MOST_HELD_OUT = 8
_FEWEST_TO_HOLD_OUT = 5


def are_wanted(job: Mapping[str, Any]) -> bool:
    """Return whether these settings ask for pairs, through `degrade` or `sources`."""
    return bool(job.get("degrade")) or str(job.get("sources") or "off").lower() != "off"


def defaults(job: Mapping[str, Any], takes_channels: bool, is_practice: bool) -> dict[str, Default]:
    """Return the values for pairs. A model that takes its source as tokens keeps its usual ones."""
    if not (takes_channels or is_practice):
        return {}
    chosen = dict(WITH_SOURCE_CHANNELS)
    is_whole = job.get("method") == "full"
    if is_whole:
        chosen |= FOR_THE_WHOLE_MODEL
    if is_whole and is_practice:
        chosen |= _FOR_THE_WHOLE_PRACTICE_MODEL
    if is_whole or job.get("degrade"):
        chosen["guidance"] = Default(1.0, "none, since guidance moves a picture away from its source")
    return chosen


def held_out_count(wanted: int | None, pairs: int) -> int:
    """Return how many of the `pairs` to keep out of training: the number `wanted`, or else about a tenth."""
    if wanted is not None:
        return wanted
    if pairs < _FEWEST_TO_HOLD_OUT:
        return 0
    return min(_MOST_HELD_OUT, max(1, pairs // 10))
