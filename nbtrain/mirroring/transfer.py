"""Bring a run's folder up to date from a working copy, and clear that copy of what has arrived."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nbtrain.core.files import GIB, files_under, is_partial, remove
from nbtrain.core.run_folder import CHECKPOINTS, LOG, RECORD, SET_ASIDE
from nbtrain.runs import checkpoints, log, manifest, placing
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History, Work
from nbtrain.runs.placing import Say
from nbtrain.settings.job import Job

LARGE_COPY = 4 * GIB
"""A free Drive has room for only two of a full model's copies that are larger, or for one and the export."""


def is_large(checkpoint: Checkpoint) -> bool:
    size = sum(checkpoint.sums[file.name].size for stem in ("weights", "ema") for file in checkpoint.files(stem))
    return size / (2 if checkpoint.is_exact else 1) > LARGE_COPY


def make_room(history: History, job: Job) -> None:
    """Of large copies, keep only the newest, if that is intact and its loss was not wild."""
    line = History([history.folders[0]], record=history.record).checkpoints_in(history.folders[0])
    if job.training_method.has_small_state or len(line) < 2 or not is_large(newest := line[-1]):
        return
    if newest.state.get("calm_step", newest.step) >= newest.step - 1 and newest.is_intact():
        for checkpoint in line[:-1]:
            checkpoint.discard()


def copy_checkpoints(history: History, work: Path, job: Job, say: Say) -> int | None:
    """Returns the newest step, if that was copied now. Of a full model only the newest goes."""
    output, whole = history.folders[0], job.training_method.has_small_state
    there = {checkpoint.step: checkpoint for checkpoint in history.checkpoints_in(output)}
    local = history.checkpoints_in(work)
    newest = None
    for checkpoint in reversed(local):
        if not (checkpoint.step in there and there[checkpoint.step].is_intact()):
            make_room(history, job)
            if not _copy(checkpoint, output, whole, say):
                continue
            newest = checkpoint.step if checkpoint == local[-1] else newest
        if not whole:
            break
    checkpoints.prune(History([output], record=history.record).checkpoints_in(output), job)
    return newest


def copy_entries(history: History, work: Path, say: Say) -> list[manifest.Entry]:
    """The exports and scores. Returns those of `work` that are now in both."""
    entries = [entry for entry in history.all_entries if entry.run == work and history.holds(entry)]
    intact = [entry for entry in entries if entry.is_intact()]
    for entry in intact:
        manifest.carry(entry, history.folders[0], say)
    return intact


def empty(history: History, work: Path, job: Job, carried: list[manifest.Entry], say: Say) -> None:
    """Copy all but what is `carried` already, and only then remove it. A full model's checkpoints and branches stay."""
    output, whole = history.folders[0], job.training_method.has_small_state
    log.prepare(work, say)
    log.merge(work, output, say)
    arrived: list[Work] = [*carried]
    arrived += [one for one in history.checkpoints_in(work) if whole and one.is_intact()]
    entries = [entry for entry in history.all_entries if entry.run == work]
    staying = [work / SET_ASIDE, *(one.folder for one in history.all_checkpoints if one.run == work)]
    accounted = {work / RECORD, work / LOG, *(entry.file for entry in entries), *([] if whole else staying)}
    accounted |= {path for one in arrived for path in one.paths}
    # A damaged file of ours must not take the place of the intact one.
    spoilt = {CHECKPOINTS, *(top for entry in entries for top in entry.tops)}
    rest = [file for file in _whole_files(work) if not accounted & {file, *file.parents}]
    for name in (file.relative_to(work) for file in rest):
        is_blocked = name.parts[0] in spoilt or any(os.path.isfile(output / parent) for parent in name.parents)
        placing.copy_beside(work / name, output / SET_ASIDE / name if is_blocked else output / name)

    for one in arrived:
        one.discard()
    for entry in entries:
        entry.forget()
    for file in (*rest, work / LOG):
        remove(file)
    if set(_whole_files(work)) <= {work / RECORD}:
        remove(work)
    else:
        placing.remove_empty_folders(work)


def _whole_files(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if not any(map(is_partial, (file, *file.parents)))]


def _copy(checkpoint: Checkpoint, output: Path, whole: bool, say: Say) -> bool:
    try:
        checkpoints.publish(output, checkpoint.step, lambda folder: _write(checkpoint, folder, whole), say)
    except (OSError, ValueError):
        if checkpoint.is_intact():
            raise
        return False  # damaged, or pruned while it was being copied
    return True


def _write(checkpoint: Checkpoint, folder: Path, whole: bool) -> dict[str, Any]:
    """A full model's checkpoint is too large for Drive, so only its weights go, in half precision."""
    from safetensors import SafetensorError
    from safetensors.numpy import load, save

    stems = ("weights", "ema", "optimizer") if whole else ("weights", "ema")
    for file in [file for stem in stems for file in checkpoint.files(stem)]:
        data = checkpoint.verified_bytes(file)
        try:
            (folder / file.name).write_bytes(
                data if whole else save({name: value.astype("float16") for name, value in load(data).items()})
            )
        except SafetensorError as error:
            raise OSError(str(error)) from None
    return checkpoint.state | {"exact": whole, "leg": checkpoint.leg}
