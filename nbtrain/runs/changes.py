"""Compare a job with the run that is already in its folder: each change is applied or refused, never ignored."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import digest
from nbtrain.core.job import BEFORE_THEY_EXISTED, POLICIES, Job
from nbtrain.core.policy import Resume
from nbtrain.data import model_captions
from nbtrain.data.photos import Photo
from nbtrain.loras.starting import Beginning, from_init_lora
from nbtrain.loras.stored import mark_of
from nbtrain.models.base import Base
from nbtrain.runs.kept_photos import kept_copy
from nbtrain.runs.lineage import Leg
from nbtrain.runs.record import BaseRecord, Record, run_name

_FROM = " from "
_remembered_digest = functools.lru_cache(maxsize=8192)(digest)  # the form asks again at every edit


def photo_marks(photos: list[Photo], own_class_images: dict[str, list[Photo]]) -> dict[str, str]:
    """Names each photo in a way that survives moving its folder."""
    marks, seen = {}, Counter[str]()
    own = [("class image ", photo) for group in own_class_images.values() for photo in group]
    for prefix, photo in [("", photo) for photo in photos] + own:
        name = prefix + photo.file
        seen[name] += 1
        key = f"{name} ({seen[name]})" if seen[name] > 1 else name
        words = _remembered_digest(photo.caption, photo.repeats, photo.class_prompt, *photo.other_captions)
        # An automatic mask may round differently on the next machine.
        mask = " auto" if photo.has_auto_mask else f" {photo.mask.digest[:12]}" if photo.mask else ""
        source = f"{_FROM}{photo.source_picture.digest[:12]}" if photo.source_picture else ""
        marks[key] = f"{photo.digest[:12]} {words[:12]}{mask}{source}"
    return marks


def described(job: Job, base: Base, marks: dict[str, str], begun: Record | None) -> Record:
    """The record that a job would have, but for its lineage. `begun` is its run's, if that has a checkpoint."""
    return Record(
        lineage=[Leg(id="")],
        name=run_name(Path(job.output)),
        job=job.model_dump(mode="json"),
        given=[],
        base=BaseRecord.of(base),
        resolution=job.resolution or base.resolution,
        photos=marks,
        photos_mark=digest(list(marks.values())),
        init_lora=init_lora_mark(job, begun),
        adapters=base.adapters,
    )


def with_init_lora(job: Job, base: Base, begun: Record | None) -> Beginning:
    """`begun` is the job's run, if that has a checkpoint. One that recorded no layers took them from its settings."""
    if not job.init_lora or (begun and begun.init_lora and not begun.adapters):
        return Beginning(job, base)
    return from_init_lora(job, base, begun.adapters if begun else None)


def with_earlier_rules(job: Job, old: Record) -> Job:
    """A run reads its photos and captions as it did when it began, unless the job says otherwise."""
    kept = {name: old.job[name] for name in BEFORE_THEY_EXISTED if name not in (*job.model_fields_set, *old.given)}
    kept = {name: value for name, value in kept.items() if value != getattr(job, name)}
    return job.replace(**kept) if kept else job


def earlier_defaults(old: Record, job: Job, given: Collection[str], resolution: int) -> dict[str, Any]:
    """The values that the run began with, for settings whose default is now another. `given` are the user's own."""
    began, now = old.job | {"resolution": old.resolution}, job.model_dump(mode="json") | {"resolution": resolution}
    names = [*_ruled(Resume.FIXED, Resume.ADJUSTABLE, Resume.LISTED), "resolution"]
    return {
        name: began[name]
        for name in names
        if name in began and name not in given and name not in old.given and began[name] != now[name]
    }


def obstacles(old: Record, new: Record, step: int) -> list[str]:
    """In a few words each, why a run at `step` cannot go on as `new`."""
    steps = new.job["steps"]
    idle = _differences(old, new, Resume.ADJUSTABLE) if steps == step else []
    too_few = [f"steps is {steps}, and it has done {step}"] if steps < step else []
    return _refused(old, new) or too_few or [f"{line}, with no steps left" for line in idle]


def accept_changes(old: Record, new: Record, job: Job, step: int) -> list[str]:
    """Lines that say what changes from `step` on. Raises `UserError` if the run cannot go on as `new`."""
    refused = _refused(old, new)
    restart = "For a new run, choose another output" + (
        "; init_lora starts it from this one's weights." if job.training_method.has_frozen_base else "."
    )
    if refused:
        heading = f"{job.output} holds a run at step {step} that cannot go on with these changes:"
        copy = kept_copy(job, old) if old.photos_mark != new.photos_mark else None
        photos = f" Its photos are in {copy}." if copy and str(copy) != job.images else ""
        if any("its caption" in line for line in refused) and model_captions.file_of(job).exists():
            photos += " If `nbtrain caption` has written captions since, use_model_captions = false does without them."
        raise UserError(f"{listing(heading, refused, most=20)}\nUndo them to continue it.{photos} {restart}")
    if job.steps < step:
        raise UserError(
            f"{job.output} is already at step {step}, past steps = {job.steps}. Raise steps to continue it, or go back"
            f" to a kept step with from_step. {restart}"
        )
    if job.steps == step and (idle := _differences(old, new, Resume.ADJUSTABLE)):
        heading = f"{job.output} has done all {step} steps, so these changes would have no effect:"
        raise UserError(f"{listing(heading, idle)}\nRaise steps to train on with them. {restart}")
    return _differences(old, new, Resume.LISTED, Resume.ADJUSTABLE)


def names_same_base(old: Record, job: Job) -> bool:
    return (old.job["model"], old.job.get("vae")) == (job.model, job.vae)


def differs_in_training(old: Record, job: Job) -> bool:
    before, now = (one.model_dump(mode="json") for one in (_as_job(old.job), job))
    return any(before[name] != now[name] for name in _ruled(Resume.FIXED, Resume.ADJUSTABLE))


def init_lora_mark(job: Job, old: Record | None) -> str | None:
    """`old` is given for a run that has a checkpoint, and so no longer needs the file."""
    if not job.init_lora or (old and old.init_lora and not Path(job.init_lora).exists()):
        return old.init_lora if job.init_lora and old else None
    try:
        return mark_of(Path(job.init_lora))
    except UserError as error:
        raise UserError(f"init_lora: {error}") from None


def _refused(old: Record, new: Record) -> list[str]:
    before, now = old.job, new.job
    refused = _differences(old, new, Resume.FIXED)
    if not before["num_class_images"] and not now["prior_teacher"]:
        refused = [line for line in refused if not line.startswith("num_class_images")]
        refused.append("prior_teacher: True -> False, in a run with num_class_images = 0")
    if old.photos_mark != new.photos_mark:
        refused += _photo_changes(old.photos, new.photos)
    if before["optimizer"] != now["optimizer"] and _kind_of_state(before) != _kind_of_state(now):
        refused.append(f"optimizer: {before['optimizer']!r} -> {now['optimizer']!r}")
    if old.resolution != new.resolution:
        refused.append(f"resolution: {old.resolution} -> {new.resolution}")
    has_other_vae = before["model"] == now["model"] and before.get("vae") != now["vae"]
    if has_other_vae and old.base.identity != new.base.identity:
        refused.append(f"vae: {before.get('vae')!r} -> {now['vae']!r}")
    elif (old.base.identity, old.base.prediction_type) != (new.base.identity, new.base.prediction_type):
        what = f"the {before['model']} ({old.base.prediction_type}){', with the vae,' if now['vae'] else ''}"
        refused.append(f"model: {now['model']} is not {what} that the run began with")
    if old.init_lora != new.init_lora:
        refused.append("init_lora: not the file that the run began with")
    return refused


def _differences(old: Record, new: Record, *rules: Resume) -> list[str]:
    before = _as_job(old.job).model_dump(mode="json")
    return [
        f"{name}: {before[name]!r} -> {new.job[name]!r}" for name in _ruled(*rules) if before[name] != new.job[name]
    ]


def _kind_of_state(settings: dict[str, Any]) -> str:
    """AdamW's forms can take over each other's."""
    optimizer = _as_job(settings).first_optimizer
    return "adamw" if "adamw" in optimizer else optimizer


def _as_job(recorded: dict[str, Any]) -> Job:
    """A setting that is younger than the run has its default. Captions are slow to check, and not compared here."""
    return Job(**recorded | {"captions": {}})


def _ruled(*rules: Resume) -> tuple[str, ...]:
    return POLICIES.where(lambda policy: policy.resume in rules)


def _photo_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    if not old:
        return ["the photos or their captions differ"]
    lines = [f"{name}: removed" for name in old if name not in new] + [
        f"{name}: added" for name in new if name not in old
    ]
    for name in [name for name in old if new.get(name, old[name]) != old[name]]:
        parts = zip(("the picture", "its caption or repeats"), old[name].split(), new[name].split(), strict=False)
        rest = "its mask" if old[name].partition(_FROM)[2] == new[name].partition(_FROM)[2] else "its source"
        lines.append(f"{name}: {next((what for what, then, now in parts if then != now), rest)} changed")
    return lines or ["the photos come in another order"]
