"""Move checkpoints and exports that are not part of a run's history into runs of their own, under set-aside."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

from nbtrain.core import pictures
from nbtrain.core.files import digest
from nbtrain.core.run_folder import CHECKPOINTS, PREVIEWS, RECORD, SET_ASIDE
from nbtrain.runs import safe_files
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History, Snapshot
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record

Branches = dict[Path, set[int]]
"""The steps that were moved, by the branch's folder."""


def set_aside_branches(history: History, folder: Path) -> Branches:
    """Move the snapshots in `folder` that are not part of the current history into branches.

    Damaged files, and those of a segment that no record names, stay where they are.
    """
    strays = [one for one in history.snapshots() if one.run == folder and not history.includes(one)]
    duplicates = {(one.segment_id, one.step) for one in strays if _is_duplicate(one, history)}
    moved: Branches = defaultdict(set)
    records: dict[Path, Record] = {}
    for snapshot in strays:
        owner = history.record_of(snapshot)
        if isinstance(snapshot, Entry) and not _has_own_file(snapshot, history):
            snapshot.unlist()
        elif (snapshot.segment_id, snapshot.step) in duplicates:
            snapshot.discard()
        elif owner and snapshot.is_intact(history.check):
            branch = folder / SET_ASIDE / folder_name(owner)
            if not os.path.lexists(branch / RECORD):
                _as_branch(owner).save(branch)
            _move(snapshot, branch)
            moved[branch].add(snapshot.step)
            records[branch] = owner
    _clear_previews(history, folder, records)
    return dict(moved)


def folder_name(record: Record) -> str:
    """Return the name of the folder in which this record's history is kept as a branch."""
    return f"branch-{record.segment.id}"


def describe(branch: Path, steps: set[int], went_back: bool = False) -> str:
    """Return the notice that these steps were moved. `went_back` says that the run restarts from an earlier step."""
    which = f"step {min(steps)}"
    if len(steps) > 1:
        which = f"steps {min(steps)} to {max(steps)}"
    if went_back:
        return f"The run goes back behind {which}. That work is kept, as a run of its own, in {branch}."
    return f"Two copies of this run have diverged. Both are kept: the older, with {which}, is now in {branch}."


def _is_duplicate(snapshot: Snapshot, history: History) -> bool:
    """Return whether this is a checkpoint with the very same tensors as the current history's at that step."""
    if not isinstance(snapshot, Checkpoint):
        return False
    current = history.checkpoint(snapshot.step)
    return current is not None and current.fingerprint == snapshot.fingerprint


def _has_own_file(entry: Entry, history: History) -> bool:
    """Return whether the entry's file exists, and is not the current history's export of the same name."""
    for current in history.entries(entry.kind, entry.step):
        if current.path == entry.path and current.is_intact():
            return False
    return os.path.lexists(entry.path)


def _as_branch(record: Record) -> Record:
    changes = {"id": digest(record.id, record.segment.id), "is_branch": True, "sound_step": None, "kept_photos": {}}
    return record.model_copy(update=changes)


def _move(snapshot: Snapshot, branch: Path) -> None:
    if isinstance(snapshot, Checkpoint):
        safe_files.move(snapshot.folder, branch / CHECKPOINTS / snapshot.folder.name)
        return
    snapshot.model_copy(update={"run": branch}).save()
    for name in snapshot.top_level_names:
        safe_files.move(snapshot.run / name, branch / name)
    snapshot.unlist()


def _clear_previews(history: History, folder: Path, branches: dict[Path, Record]) -> None:
    """Move each branch's previews into it, and delete those of steps that were trained but never saved."""
    record = history.record
    assert record
    for file in folder.glob(f"{PREVIEWS}/step-*.png"):
        made_by, step = pictures.origin(file)
        if not made_by or record.includes(made_by, step):
            continue
        if not pictures.is_whole(file):  # the user may have edited it
            continue
        owners = [branch for branch, owner in branches.items() if owner.includes(made_by, step)]
        if owners:
            safe_files.move(file, owners[0] / PREVIEWS / file.name)
        elif record.has_segment(made_by):
            safe_files.discard(file)
