"""What sets several runs apart, in the words of their settings."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from nbtrain.core.text import short_names
from nbtrain.runs.record import Record
from nbtrain.settings.conflicts import unused_settings
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.policy import Group, Resume

_SAID_OTHERWISE = ("steps", "captions", "excluded", "concepts", "images", "class_images", "revision")


def differences(records: list[Record]) -> list[dict[str, Any]]:
    """For each run, its values of the settings that bear on the result and are not the same in all."""
    settings = [_telling(record, records) for record in records]
    names = [name for name in settings[0] if any(one[name] != settings[0][name] for one in settings)]
    # A default that only follows another setting, as alpha does the rank, would bury the one that was changed.
    chosen = [name for name in names if name not in POLICIES or any(name in record.given for record in records)]
    return [{name: one[name] for name in chosen or names} for one in settings]


def in_words(settings: dict[str, Any], longest: int = 60) -> str:
    def short(value: Any) -> str:
        text = (
            f"{value:g}"
            if isinstance(value, float)
            else "none"
            if value is None
            else json.dumps(value, ensure_ascii=False)
        )
        return text if len(text) <= longest else text[: longest - 1] + "…"

    return ", ".join(f"{name} = {short(value)}" for name, value in settings.items())


def _telling(record: Record, among: list[Record]) -> dict[str, Any]:
    job = Job(**record.job | {"captions": {}}).model_dump(mode="json") | {"resolution": record.resolution}
    names = POLICIES.where(lambda policy: policy.resume is not Resume.FREE and policy.group is not Group.SAVING)
    settings: dict[str, Any] = {name: job[name] for name in names if name not in _SAID_OTHERWISE}
    settings |= dict.fromkeys(unused_settings(record.job["method"]))
    for name in [name for name in settings if POLICIES[name].path and os.path.isabs(settings[name] or "")]:
        settings[name] = short_names([Path(settings[name]), *(Path(one.job.get(name) or "none") for one in among)])[0]
    # A prompt or a mask is part of the photos' mark, and is better named as itself.
    pictures = [one.photo_hashes for one in (record, *among)]
    is_explained = any(one.job[name] != record.job[name] for one in among for name in ("prompt", "class_prompt"))
    marks = list(dict.fromkeys(one.photos_mark for one in among))
    if not is_explained or any(one != pictures[0] for one in pictures):
        settings["photos and captions"] = f"set {marks.index(record.photos_mark) + 1}"
    return settings
