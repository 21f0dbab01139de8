"""Copy files from a working copy to the run's own folder, and delete the working copy once they have arrived.

In each `history` here, the first folder is the run's own.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nbtrain.core.files import GIB, files_under, is_partial, remove
from nbtrain.core.run_folder import CHECKPOINTS, LOG, RECORD, SET_ASIDE
from nbtrain.runs import checkpoints, log, manifest, retention, safe_files
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History, Snapshot
from nbtrain.runs.manifest import Entry
from nbtrain.runs.safe_files import Say
from nbtrain.settings.job import Job

LARGE_COPY = 4 * GIB
"""A free Drive has room for only two of a full model's copies that are larger, or for one and the export."""


def is_large(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's weights, in half precision, are larger than `LARGE_COPY`."""
    files = checkpoint.files("weights") + checkpoint.files("ema")
    size = sum(checkpoint.checksums[file.name].size for file in files)
    if checkpoint.is_exact:
        return size / 2 > LARGE_COPY
    return size > LARGE_COPY


def drop_old_large_checkpoints(history: History, job: Job) -> None:
    """Of a large model's mirrored checkpoints, keep only the newest, if that is intact and its loss was normal."""
    mirrored = _checkpoints_in_output(history)
    if job.training_method.has_small_state or len(mirrored) < 2:
        return
    *older, newest = mirrored
    if is_large(newest) and newest.calm_step >= newest.step - 1 and newest.is_intact():
        for checkpoint in older:
            checkpoint.discard()


def copy_checkpoints(history: History, working_copy: Path, job: Job, say: Say) -> int | None:
    """Copy the checkpoints that the run's folder lacks, newest first; of a full model, only the newest.

    Return the step of the newest checkpoint if this call copied it, and otherwise None.
    """
    output = history.folders[0]
    exact = job.training_method.has_small_state
    mirrored = {checkpoint.step: checkpoint for checkpoint in history.checkpoints_in(output)}
    local = history.checkpoints_in(working_copy)
    copied_step = None
    for checkpoint in reversed(local):
        has_arrived = checkpoint.step in mirrored and mirrored[checkpoint.step].is_intact()
        if not has_arrived:
            drop_old_large_checkpoints(history, job)
            if not _copy_checkpoint(checkpoint, output, exact, say):
                continue
            if checkpoint == local[-1]:
                copied_step = checkpoint.step
        if not exact:
            break
    retention.prune(_checkpoints_in_output(history), history, job)
    return copied_step


def copy_entries(history: History, working_copy: Path, say: Say) -> list[Entry]:
    """Copy the intact exports and scores, and return their entries in the working copy."""
    entries = [entry for entry in history.all_entries if entry.run == working_copy and history.includes(entry)]
    intact = [entry for entry in entries if entry.is_intact()]
    for entry in intact:
        manifest.copy_entry(entry, history.folders[0], say)
    return intact


def empty_working_copy(history: History, working_copy: Path, job: Job, copied: list[Entry], say: Say) -> None:
    """Copy whatever else the working copy holds to the run's folder, and only then delete it.

    `copied` has the entries that have arrived. A full model's exact checkpoints and branches stay on this machine.
    """
    output = history.folders[0]
    log.prepare(working_copy, say)
    log.merge(working_copy, output, say)

    entries = [entry for entry in history.all_entries if entry.run == working_copy]
    arrived: list[Snapshot] = list(copied)
    not_to_copy = {working_copy / RECORD, working_copy / LOG}
    not_to_copy.update(entry.manifest_file for entry in entries)
    if job.training_method.has_small_state:
        arrived += [checkpoint for checkpoint in history.checkpoints_in(working_copy) if checkpoint.is_intact()]
    else:
        not_to_copy.add(working_copy / SET_ASIDE)
        not_to_copy.update(one.folder for one in history.all_checkpoints if one.run == working_copy)
    for snapshot in arrived:
        not_to_copy.update(snapshot.paths)

    # What is left may be a damaged checkpoint or export, which must not take the place of the intact one.
    reserved_names = {CHECKPOINTS}
    for entry in entries:
        reserved_names.update(entry.top_level_names)
    leftovers = [file for file in _finished_files(working_copy) if not_to_copy.isdisjoint([file, *file.parents])]
    for file in leftovers:
        name = file.relative_to(working_copy)
        if name.parts[0] in reserved_names or any(os.path.isfile(output / parent) for parent in name.parents):
            safe_files.copy_beside(file, output / SET_ASIDE / name)
        else:
            safe_files.copy_beside(file, output / name)

    for snapshot in arrived:
        snapshot.discard()
    for entry in entries:
        entry.unlist()
    for file in (*leftovers, working_copy / LOG):
        remove(file)
    if set(_finished_files(working_copy)) <= {working_copy / RECORD}:
        remove(working_copy)
    else:
        safe_files.remove_empty_folders(working_copy)


def _checkpoints_in_output(history: History) -> list[Checkpoint]:
    """Read the run's own folder again, since checkpoints have been added or removed since `history` was made."""
    output = history.folders[0]
    return History([output], record=history.record).checkpoints_in(output)


def _finished_files(folder: Path) -> list[Path]:
    """Return the folder's files, without the temporary ones of a write that has not finished."""
    return [file for file in files_under(folder) if not any(map(is_partial, (file, *file.parents)))]


def _copy_checkpoint(checkpoint: Checkpoint, output: Path, exact: bool, say: Say) -> bool:
    """Copy a checkpoint. Return False if it is damaged, or was pruned while it was being copied."""
    try:
        checkpoints.publish(output, checkpoint.step, lambda folder: _write(checkpoint, folder, exact), say)
    except (OSError, ValueError):
        if checkpoint.is_intact():
            raise
        return False
    return True


def _write(checkpoint: Checkpoint, folder: Path, exact: bool) -> dict[str, Any]:
    """Write the checkpoint's tensors into `folder`, and return its state.

    Unless `exact`, only the weights are written, in half precision: a full model's checkpoint is too large for Drive.
    """
    files = checkpoint.files("weights") + checkpoint.files("ema")
    if exact:
        files += checkpoint.files("optimizer")
    for file in files:
        data = checkpoint.verified_bytes(file)
        if not exact:
            data = _in_half_precision(data)
        (folder / file.name).write_bytes(data)
    return checkpoint.state | {"exact": exact, "leg": checkpoint.segment_id}


def _in_half_precision(data: bytes) -> bytes:
    from safetensors import SafetensorError
    from safetensors.numpy import load, save

    try:
        return save({name: tensor.astype("float16") for name, tensor in load(data).items()})
    except SafetensorError as error:
        raise OSError(str(error)) from None
