"""Choose where a run goes on from, and make its folders ready for that."""

from __future__ import annotations

import time
import uuid
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.files import sweep_partials
from nbtrain.core.run_folder import CHECKPOINTS, FOLDERS, RECORD
from nbtrain.runs import adoption, branches, checkpoints, log
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History
from nbtrain.runs.lineage import Leg
from nbtrain.runs.placing import Say
from nbtrain.runs.record import Record, is_cut_off


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None
    notes: list[str]

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def require_ours(history: History) -> None:
    """Refuse a folder with no record, unless all that it holds may be left from a run of ours."""
    own = history.copies[0]
    if history.record:
        return
    if own.damage and (own.checkpoints or not is_cut_off(own.folder)):
        raise own.damage
    if any(not checkpoint.leg for checkpoint in own.checkpoints):
        raise UserError(f"{own.folder} holds checkpoints, but no {RECORD}. Restore that, or choose another output.")
    if not all(map(checkpoints.has_only_our_names, checkpoints.folders(own.folder).values())):
        raise UserError(f"{own.folder} is not an nbtrain run, but holds {CHECKPOINTS}. Choose another output.")


def choose_start(history: History, from_step: int | None) -> Start:
    if from_step is not None:
        return Start(_asked_for(history, from_step), [])
    checkpoint, record = history.checkpoint(), history.record
    step = checkpoint.step if checkpoint else 0
    if record and record.sound_step is not None:
        return Start(checkpoint, [f"Training had diverged, so the run goes back to step {step}."])
    whole = {one.folder for one in history.all_checkpoints if not history.holds(one) and one.is_intact(history.check)}
    notes = [
        f"The checkpoint {folder} is damaged; going back to the one before it."
        for run in history.folders
        for later, folder in checkpoints.folders(run).items()
        if later > step and folder not in whole and checkpoints.has_only_our_names(folder)
    ]
    reached = history.recorded_step
    if reached > step and not notes:
        notes.append(
            f"The run had reached step {reached}, but that checkpoint is gone, so it goes on from step {step}."
        )
    return Start(checkpoint, notes)


def next_lineage(history: History, start: int, changes: list[str], settings: dict[str, Any]) -> list[Leg]:
    """Return the legs that lead up to the step `start`, and a new one with these settings."""
    legs = history.record.lineage if history.record else []
    earlier = [
        leg.model_copy(update={"settings": history.record_at(leg.start + 1).leg_settings})
        for leg in legs
        if leg.start < start
    ]
    began = max(time.time(), history.newest_time + 1e-3)
    return [*earlier, Leg(id=uuid.uuid4().hex[:12], start=start, began=began, changes=changes, settings=settings)]


def is_in_order(history: History) -> bool:
    """Whether `prepare_folders` would have nothing to do, and no working copy is left."""
    own, record = history.copies[0].record, history.record
    is_current = bool(own and record and (own.leg.id, own.revision) == (record.leg.id, record.revision))
    strays = (work for work in history.works() if not history.holds(work) and history.holder(work))
    return is_current and len(history.folders) == 1 and not any(work.is_intact(history.check) for work in strays)


def prepare_folders(earlier: History, record: Record, small_state: bool, say: Say) -> None:
    """Under the lock: leave only `record`'s history in place, and give format 1's files their hashes."""
    folders = earlier.folders
    for folder in folders:
        for place in (folder, *(folder / name for name in FOLDERS)):
            sweep_partials(place)
        log.prepare(folder, say)
    for entry in earlier.all_entries:
        if entry.kind == "scores" or not all(one.sha256 for one in entry.files.values()):
            adoption.with_hashes(entry).save()
    history = History(folders, record=record)
    found: branches.Branches = {}
    for folder in folders:
        for branch, steps in branches.set_aside_other_lines(history, folder).items():
            # The mirror carries a LoRA's branches into the run's folder, and leaves a full model's where they are.
            found.setdefault(folders[0] / branch.relative_to(folder) if small_state else branch, set()).update(steps)
    for branch, steps in found.items():
        went_back = earlier.record is not None and branch.name == branches.name_of(earlier.record)
        say(branches.describe(branch, steps, went_back))
    if earlier.copies[0].damage:
        say(f"{folders[0] / RECORD} was damaged, and has been written again.")
    for folder in folders:
        record.save(folder)


def _asked_for(history: History, step: int) -> Checkpoint | None:
    checkpoint = history.checkpoint(step)
    if step and not checkpoint:
        kept = [0, *history.checkpoint_steps()]
        raise UserError(f"This run has no checkpoint of step {step} to go on from. Choose from_step among {kept}.")
    return checkpoint
