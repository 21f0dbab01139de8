"""Keep work that is not part of a run's history as a run of its own, under set-aside."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

from nbtrain.core import pictures
from nbtrain.core.files import digest
from nbtrain.core.run_folder import CHECKPOINTS, PREVIEWS, RECORD, SET_ASIDE
from nbtrain.runs import placing
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History, Work
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record

Branches = dict[Path, set[int]]
"""Steps, by the folder that they were moved to."""


def set_aside_other_lines(history: History, folder: Path) -> Branches:
    """Damaged files and those of unknown origin stay where they are."""
    others = [work for work in history.works() if work.run == folder and not history.holds(work)]
    repeated = {
        (work.leg, work.step) for work in others if isinstance(work, Checkpoint) and _is_repeated(work, history)
    }
    branches: Branches = defaultdict(set)
    holders: dict[Path, Record] = {}
    for work in others:
        holder = history.holder(work)
        if isinstance(work, Entry) and not _is_there(work, history):
            work.forget()
        elif (work.leg, work.step) in repeated:
            work.discard()
        elif holder and work.is_intact(history.check):
            branch = folder / SET_ASIDE / name_of(holder)
            if not os.path.lexists(branch / RECORD):
                own = {"id": digest(holder.id, holder.leg.id), "is_branch": True, "sound_step": None, "kept_photos": {}}
                holder.model_copy(update=own).save(branch)
            _move(work, branch)
            branches[branch].add(work.step)
            holders[branch] = holder
    _clear_previews(history, folder, holders)
    return dict(branches)


def name_of(record: Record) -> str:
    return f"branch-{record.leg.id}"


def describe(branch: Path, steps: set[int], went_back: bool = False) -> str:
    which = f"step {min(steps)}" if len(steps) == 1 else f"steps {min(steps)} to {max(steps)}"
    if went_back:
        return f"The run goes back behind {which}. That work is kept, as a run of its own, in {branch}."
    return f"Two copies of this run have diverged. Both are kept: the older, with {which}, is now in {branch}."


def _is_repeated(checkpoint: Checkpoint, history: History) -> bool:
    """Two legs that made the very same tensors have not diverged."""
    same = history.checkpoint(checkpoint.step)
    return bool(same and same.mark == checkpoint.mark)


def _is_there(entry: Entry, history: History) -> bool:
    """False also if its file has the same bytes as this history's export of that name."""
    shared = any(one.path == entry.path and one.is_intact() for one in history.entries(entry.kind, entry.step))
    return not shared and os.path.lexists(entry.path)


def _move(work: Work, branch: Path) -> None:
    if isinstance(work, Checkpoint):
        placing.move(work.folder, branch / CHECKPOINTS / work.folder.name)
        return
    work.model_copy(update={"run": branch}).save()
    for top in work.tops:
        placing.move(work.run / top, branch / top)
    work.forget()


def _clear_previews(history: History, folder: Path, holders: dict[Path, Record]) -> None:
    """A branch takes its own. Those of steps that were never saved go, if they are as they were drawn."""
    assert history.record
    for file in folder.glob(f"{PREVIEWS}/step-*.png"):
        leg, step = pictures.origin(file)
        if not leg or history.record.holds(leg, step) or not pictures.is_whole(file):
            continue
        if branch := next((path for path, holder in holders.items() if holder.holds(leg, step)), None):
            placing.move(file, branch / PREVIEWS / file.name)
        elif leg in {one.id for one in history.record.lineage}:
            placing.discard(file)
