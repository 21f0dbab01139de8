"""What a job that learns from pairs has by default, and which settings it cannot have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SETTINGS = ("steps", "batch_size", "learning_rate", "guidance", "caption_dropout", "source_dropout")
"""Those whose defaults depend on how the family takes a source."""
_DROPOUT = 0.05  # InstructPix2Pix's, which its pipeline's guidance relies on
_WHOLE = {"steps": 2000, "batch_size": 2, "learning_rate": 5e-5}
_WHOLE_PRACTICE = {
    "steps": 1000,
    "batch_size": 4,
    "learning_rate": 2e-3,
    "stratified_timesteps": True,
    "checkpoint_every": 250,
}
_MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 8, 5


def are_wanted(job: Mapping[str, Any]) -> bool:
    return bool(job.get("degrade")) or str(job.get("sources") or "off").lower() != "off"


def values(job: Mapping[str, Any], source_as: str | None, is_practice: bool) -> dict[str, Any]:
    if source_as != "channels" and not is_practice:
        return {}
    found: dict[str, Any] = {"caption_dropout": _DROPOUT, "source_dropout": _DROPOUT}
    if is_whole := job.get("method") == "full":
        found |= (_WHOLE_PRACTICE if is_practice else _WHOLE) | {"lr_schedule": "linear"}
    # Guidance moves a picture away from its source.
    return found | ({"guidance": 1.0} if is_whole or job.get("degrade") else {})


def held_out_count(wanted: int | None, pairs: int) -> int:
    usual = min(_MOST_HELD_OUT, max(1, pairs // 10)) if pairs >= _FEWEST_TO_HOLD_OUT else 0
    return usual if wanted is None else wanted


def obstacle(job: Mapping[str, Any]) -> str | None:
    harms = [name for name in ("degrade_blur", "degrade_noise", "degrade_jpeg") if job[name]]
    has_sources = are_wanted({"sources": job["sources"]})
    if harms and not job["degrade"]:
        return f"{harms[0]} needs degrade, the factor by which sources are smaller. degrade = 1 keeps their size"
    if not are_wanted(job):
        return None
    if has_sources and job["degrade"]:
        return "sources and degrade both say where the before pictures come from. Give only one"
    if job["degrade"] == 1 and not harms:
        return "degrade = 1 alone changes nothing. Raise it, or add degrade_blur, degrade_noise or degrade_jpeg"
    if any(dict(owner)["class_prompt"] for owner in (job, *job["concepts"])):
        return "class_prompt does not go with pairs: a class image has no source to be made from. Leave it out"
    if has_sources and job["concepts"]:
        return "concepts does not go with sources, which are paired with images alone. Use subfolders of images"
    return None
