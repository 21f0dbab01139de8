"""Compare a job with the run that is already in its folder: each change is applied or refused, never ignored."""

from __future__ import annotations

import functools
from collections import Counter
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import digest
from nbtrain.core.findings import Findings
from nbtrain.data.captions import model_captions
from nbtrain.data.photos import Photo
from nbtrain.loras.stored import mark_of
from nbtrain.mirroring.kept_photos import kept_copy
from nbtrain.models.base import Base
from nbtrain.runs.record import BaseRecord, Record, Segment, run_name
from nbtrain.settings.conflicts import unused_settings
from nbtrain.settings.field_types import as_list
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.methods import METHODS
from nbtrain.settings.policy import Resume

_FROM = " from "
_PHOTO_CHANGED = "photo_changed"
_CAPTION_CHANGED = "caption_changed"
_cached_digest = functools.lru_cache(maxsize=8192)(digest)  # the form asks again at every edit


def photo_fingerprints(photos: list[Photo], own_class_images: dict[str, list[Photo]]) -> dict[str, str]:
    """Return a fingerprint of each photo and class image, by a name that survives moving its folder."""
    named = [(photo.file, photo) for photo in photos]
    for class_images in own_class_images.values():
        named += [(f"class image {photo.file}", photo) for photo in class_images]
    fingerprints = {}
    times_seen: Counter[str] = Counter()
    for name, photo in named:
        times_seen[name] += 1
        if times_seen[name] > 1:  # several concepts may have a file of that name
            name = f"{name} ({times_seen[name]})"
        fingerprints[name] = _fingerprint(photo)
    return fingerprints


def described(job: Job, base: Base, fingerprints: dict[str, str], begun: Record | None) -> Record:
    """Return the job's record, with a placeholder segment. `begun` is its run's record, if that has a checkpoint."""
    return Record(
        segments=[Segment(id="")],
        name=run_name(Path(job.output)),
        job=job.model_dump(mode="json"),
        given=[],
        base=BaseRecord.of(base),
        resolution=job.resolution or base.resolution,
        photos=fingerprints,
        photos_mark=digest(list(fingerprints.values())),
        init_lora=init_lora_fingerprint(job, begun),
        adapters=base.adapters,
    )


def obstacles(old: Record, new: Record, step: int) -> list[str]:
    """Return the reasons why a run at `step` cannot continue as `new`, in a few words each."""
    steps = new.job["steps"]
    refused = _refused(old, new)
    if refused:
        return [finding.message for finding in refused]
    if steps < step:
        return [f"steps is {steps}, and it has done {step}"]
    if steps == step:
        return [f"{line}, with no steps left" for line in _differences(old, new, Resume.ADJUSTABLE).values()]
    return []


def adjustments(old: Record, new: Record) -> list[str]:
    """Return a line for each setting that would train the steps to come differently."""
    return list(_differences(old, new, Resume.ADJUSTABLE).values())


def accept_changes(old: Record, new: Record, job: Job, step: int) -> list[str]:
    """Return a line for each change that applies from `step` on. Raise `UserError` if one cannot be applied."""
    restart = _how_to_restart(old)
    refused = _refused(old, new)
    if refused:
        heading = f"{job.output} holds a run at step {step} that cannot go on with these changes:"
        lines = listing(heading, [finding.message for finding in refused], most=20)
        raise UserError(f"{lines}\nUndo them to continue it.{_about_photos(old, job, refused)} {restart}", refused)
    if job.steps < step:
        raise UserError(
            f"{job.output} is already at step {step}, past steps = {job.steps}. Raise steps to continue it, or go back"
            f" to a kept step with from_step. {restart}",
            code="past_last_step",
        )
    adjusted = adjustments(old, new)
    if job.steps == step and adjusted:
        heading = f"{job.output} has done all {step} steps, so these changes would have no effect:"
        raise UserError(
            f"{listing(heading, adjusted)}\nRaise steps to train on with them. {restart}", code="changes_have_no_effect"
        )
    return list(_differences(old, new, Resume.LISTED, Resume.ADJUSTABLE).values())


def names_same_base(old: Record, job: Job) -> bool:
    """Return whether the job names the same model, VAE and text encoder as the record."""
    if as_list(old.job.get("text_encoder")) != job.text_encoders:
        return False
    return (old.job["model"], old.job.get("vae")) == (job.model, job.vae)


def differs_in_training(old: Record, job: Job) -> bool:
    """Return whether the job differs from the record in any setting that affects the weights."""
    before = _as_job(old.job).model_dump(mode="json")
    now = job.model_dump(mode="json")
    return any(before[name] != now[name] for name in _settings_with_rule(job.method, Resume.FIXED, Resume.ADJUSTABLE))


def init_lora_fingerprint(job: Job, old: Record | None) -> str | None:
    """Return the fingerprint of the job's `init_lora`, or None if it has none.

    `old` is given for a run that has a checkpoint. Its fingerprint stands in if the file is gone.
    """
    if not job.init_lora:
        return None
    if old and old.init_lora and not Path(job.init_lora).exists():
        return old.init_lora
    try:
        return mark_of(Path(job.init_lora))
    except UserError as error:
        raise UserError(f"init_lora: {error}", code=error.code) from None


def _fingerprint(photo: Photo) -> str:
    """Return the hashes of its picture, its text, and any mask and source, as "PICTURE TEXT MASK from SOURCE"."""
    text = _cached_digest(
        photo.caption, photo.repeats, photo.class_prompt, *photo.other_captions, *photo.marked_captions
    )
    fingerprint = f"{photo.digest[:12]} {text[:12]}"
    if photo.has_auto_mask:
        fingerprint += " auto"  # not its hash, since it may round differently on the next machine
    elif photo.mask:
        fingerprint += f" {photo.mask.digest[:12]}"
    if photo.source_picture:
        fingerprint += _FROM + " ".join(source.digest[:12] for source in photo.source_pictures)
    return fingerprint


def _how_to_restart(old: Record) -> str:
    if not METHODS[old.job["method"]].adapts_layers:
        return "For a new run, choose another output."
    setting = "init_lora" if old.job["method"] == "lora" else "model"
    return (
        f"For a new run, choose another output. To start that from this one's weights, set {setting} to the path that"
        " `nbtrain export` prints for it."
    )


def _about_photos(old: Record, job: Job, refused: Findings) -> str:
    codes = {finding.code for finding in refused}
    hints = ""
    copy = kept_copy(job, old)
    if codes & {_PHOTO_CHANGED, _CAPTION_CHANGED} and copy and str(copy) != job.images:
        hints += f" Its photos are in {copy}."
    if _CAPTION_CHANGED in codes and model_captions.file_of(job).exists():
        hints += " If `nbtrain caption` has written captions since, use_model_captions = false does without them."
    return hints


def _refused(old: Record, new: Record) -> Findings:
    """Return an error for each change that a run cannot take once it has begun."""
    before = old.job
    now = new.job
    lines = _differences(old, new, Resume.FIXED)
    if not before["num_class_images"] and not now["prior_teacher"]:
        lines.pop("num_class_images", None)
        lines["prior_teacher"] = "prior_teacher: True -> False, in a run with num_class_images = 0"
    if before["optimizer"] != now["optimizer"] and _kind_of_state(before) != _kind_of_state(now):
        lines["optimizer"] = f"optimizer: {before['optimizer']!r} -> {now['optimizer']!r}"
    if old.resolution != new.resolution:
        lines["resolution"] = f"resolution: {old.resolution} -> {new.resolution}"
    has_other_vae = before["model"] == now["model"] and before.get("vae") != now["vae"]
    has_other_encoder = before["model"] == now["model"] and before.get("text_encoder") != now["text_encoder"]
    if has_other_encoder and old.base.identity != new.base.identity:
        lines["text_encoder"] = f"text_encoder: {before.get('text_encoder')!r} -> {now['text_encoder']!r}"
    elif has_other_vae and old.base.identity != new.base.identity:
        lines["vae"] = f"vae: {before.get('vae')!r} -> {now['vae']!r}"
    elif (old.base.identity, old.base.prediction_type) != (new.base.identity, new.base.prediction_type):
        what = f"the {before['model']} ({old.base.prediction_type})"
        if now["vae"]:
            what += ", with the vae,"
        lines["model"] = f"model: {now['model']} is not {what} that the run began with"
    if before.get("embedding_vectors") and old.triggers and new.triggers not in (None, old.triggers):
        lines["trigger"] = f"trigger: {old.triggers[0]!r} is the word that the run's embedding is for"
    if old.init_lora != new.init_lora:
        lines["init_lora"] = "init_lora: not the file that the run began with"
    refused = Findings()
    for name, line in lines.items():
        refused.error("setting_changed", "", line, name)
    if old.photos_mark != new.photos_mark:
        refused += _photo_changes(old.photos, new.photos)
    return refused


def _differences(old: Record, new: Record, *rules: Resume) -> dict[str, str]:
    """Return a line for each setting with one of these rules that has changed, by the setting's name."""
    before = _as_job(old.job).model_dump(mode="json")
    return {
        name: f"{name}: {before[name]!r} -> {new.job[name]!r}"
        for name in _settings_with_rule(new.job["method"], *rules)
        if before[name] != new.job[name]
    }


def _kind_of_state(settings: dict[str, Any]) -> str:
    """Return a name that is the same for optimizers that can load each other's state, as all forms of AdamW can."""
    optimizer = _as_job(settings).first_optimizer
    if "adamw" in optimizer:
        return "adamw"
    return optimizer


def _as_job(recorded: dict[str, Any]) -> Job:
    """Return recorded settings as a job, without the captions, which are slow to validate and not compared here."""
    return Job(**recorded | {"captions": {}})


def _settings_with_rule(method: str, *rules: Resume) -> list[str]:
    names = POLICIES.where(lambda policy: policy.resume in rules)
    return [name for name in names if name not in unused_settings(method)]


def _photo_changes(old: dict[str, str], new: dict[str, str]) -> Findings:
    found = Findings()
    if not old:
        found.error(_PHOTO_CHANGED, "", "the photos or their captions differ", "images")
        return found
    for name in old | new:
        if old.get(name) != new.get(name):
            code, what = _change_of(old.get(name), new.get(name))
            found.error(code, name, f"{name}: {what}", "images")
    if not found:
        found.error(_PHOTO_CHANGED, "", "the photos come in another order", "images")
    return found


def _change_of(old: str | None, new: str | None) -> tuple[str, str]:
    """Return a code and a few words for what has become of one photo."""
    if new is None:
        return _PHOTO_CHANGED, "removed"
    if old is None:
        return _PHOTO_CHANGED, "added"
    if old.split()[0] != new.split()[0]:
        return _PHOTO_CHANGED, "the picture changed"
    if old.split()[1] != new.split()[1]:
        return _CAPTION_CHANGED, "its caption or repeats changed"
    if old.partition(_FROM)[2] != new.partition(_FROM)[2]:
        return _PHOTO_CHANGED, "its source changed"
    return _PHOTO_CHANGED, "its mask changed"
