"""Find the settings in which several runs differ, to label them in a comparison."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from nbtrain.core.text import short_names
from nbtrain.runs.record import Record
from nbtrain.settings.conflicts import unused_settings
from nbtrain.settings.field_types import as_list
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.policy import Group, Resume

_NOT_LISTED = ("steps", "captions", "excluded", "concepts", "images", "class_images", "revision")
"""A label shows the step by itself, and sums the data up as "photos and captions"."""


def differences(records: list[Record]) -> list[dict[str, Any]]:
    """Return, for each run, its values of the settings that affect the result and are not the same in all runs."""
    settings = [_comparable_settings(record, records) for record in records]
    differing = [name for name in settings[0] if any(one[name] != settings[0][name] for one in settings)]
    # A default that only follows another setting, as alpha does the rank, would bury the one that was changed.
    given = {name for record in records for name in record.given}
    chosen = [name for name in differing if name in given or name not in POLICIES]
    shown = chosen or differing
    return [{name: one[name] for name in shown} for one in settings]


def in_words(settings: dict[str, Any], longest: int = 60) -> str:
    """Return the settings as "rank = 8, flip = true", with each value cut to `longest` characters."""
    parts = []
    for name, value in settings.items():
        if isinstance(value, float):
            text = f"{value:g}"
        elif value is None:
            text = "none"
        else:
            text = json.dumps(value, ensure_ascii=False)
        if len(text) > longest:
            text = text[: longest - 1] + "…"
        parts.append(f"{name} = {text}")
    return ", ".join(parts)


def _comparable_settings(record: Record, records: list[Record]) -> dict[str, Any]:
    """Return the record's settings that affect the result, with paths cut to what tells them from the others'."""
    job = Job(**record.job | {"captions": {}}).model_dump(mode="json")
    job["resolution"] = record.resolution
    names = POLICIES.where(lambda policy: policy.resume is not Resume.FREE and policy.group is not Group.SAVING)
    settings: dict[str, Any] = {name: job[name] for name in names if name not in _NOT_LISTED}
    for name in unused_settings(record.job["method"]):
        settings[name] = None
    for name, value in settings.items():
        if POLICIES[name].path and isinstance(value, list):
            settings[name] = " | ".join(Path(place).name for place in value)
        elif POLICIES[name].path and os.path.isabs(value or ""):
            others = [Path(place) for other in records for place in as_list(other.job.get(name) or "none")]
            settings[name] = short_names([Path(value), *others])[0]

    # The prompts are part of the photos' hash. Where they may be all that differs, they are named as themselves.
    has_same_pictures = all(other.photo_hashes == record.photo_hashes for other in records)
    has_same_prompts = all(_prompts(other) == _prompts(record) for other in records)
    if has_same_prompts or not has_same_pictures:
        data_sets = list(dict.fromkeys(other.photos_mark for other in records))
        settings["photos and captions"] = f"set {data_sets.index(record.photos_mark) + 1}"
    return settings


def _prompts(record: Record) -> tuple[str | None, str | None]:
    return record.job["prompt"], record.job["class_prompt"]
