"""Choose the checkpoint that a run resumes from, and make its folders ready for the next segment."""

from __future__ import annotations

import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.files import sweep_partials
from nbtrain.core.run_folder import CHECKPOINTS, FOLDERS, RECORD
from nbtrain.events import Notice
from nbtrain.runs import branches, checkpoints, log
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History
from nbtrain.runs.record import Record, Segment, is_cut_off
from nbtrain.runs.safe_files import Say


@dataclass(frozen=True)
class Start:
    """Where training starts."""

    checkpoint: Checkpoint | None
    """None to start from the beginning."""
    notices: list[Notice]
    """For the user, if training starts before the last step that was saved."""

    @property
    def step(self) -> int:
        """The number of steps that are already done."""
        return self.checkpoint.step if self.checkpoint else 0


def require_run_or_unused(history: History) -> None:
    """Raise `UserError` if the folder has no record, but has a run.json or checkpoints that must not be replaced."""
    if history.record:
        return
    own = history.copies[0]
    if own.record_error and (own.checkpoints or not is_cut_off(own.folder)):
        raise own.record_error
    if any(not checkpoint.segment_id for checkpoint in own.checkpoints):
        raise UserError(f"{own.folder} holds checkpoints, but no {RECORD}. Restore that, or choose another output.")
    for folder in checkpoints.folders(own.folder).values():
        if not checkpoints.has_only_checkpoint_files(folder):
            raise UserError(
                f"{own.folder} is not an nbtrain run, but holds {CHECKPOINTS}. Choose another output.", code="not_a_run"
            )


def choose_start(history: History, from_step: int | None) -> Start:
    """Return the checkpoint of `from_step`, or else the newest intact one."""
    if from_step is not None:
        checkpoint = history.checkpoint(from_step)
        if from_step and not checkpoint:
            kept = [0, *history.checkpoint_steps()]
            raise UserError(
                f"This run has no checkpoint of step {from_step} to go on from. Choose from_step among {kept}.",
                code="no_such_checkpoint",
            )
        return Start(checkpoint, [])

    checkpoint = history.checkpoint()
    step = checkpoint.step if checkpoint else 0
    if history.record and history.record.sound_step is not None:
        text = f"Training had diverged, so the run goes back to step {step}."
        return Start(checkpoint, [Notice(text, code="rolled_back")])
    notices = [
        Notice(f"The checkpoint {folder} is damaged; going back to the one before it.", code="damaged_checkpoint")
        for folder in _damaged_checkpoints_after(step, history)
    ]
    reached = history.recorded_step
    if reached > step and not notices:
        text = f"The run had reached step {reached}, but that checkpoint is gone, so it goes on from step {step}."
        notices.append(Notice(text, code="missing_checkpoint"))
    return Start(checkpoint, notices)


def with_new_segment(history: History, start: int, changes: list[str], settings: dict[str, Any]) -> list[Segment]:
    """Return the segments that lead up to the step `start`, followed by a new one with these settings."""
    segments = []
    if history.record:
        for segment in history.record.segments:
            if segment.start < start:
                trained_with = history.record_at(segment.start + 1).adjustable_settings
                segments.append(segment.model_copy(update={"settings": trained_with}))
    began = max(time.time(), history.newest_time + 1e-3)  # another machine's clock may be ahead
    segments.append(Segment(id=uuid.uuid4().hex[:12], start=start, began=began, changes=changes, settings=settings))
    return segments


def is_tidy(history: History) -> bool:
    """Return whether run.json is current, no working copy is left, and nothing has to become a branch."""
    stored = history.copies[0].record
    current = history.record
    if not stored or not current or len(history.folders) > 1:
        return False
    if stored.segment.id != current.segment.id or stored.revision != current.revision:
        return False
    for snapshot in history.snapshots():
        if not history.includes(snapshot) and history.record_of(snapshot) and snapshot.is_intact(history.check):
            return False
    return True


def prepare_folders(before: History, record: Record, small_state: bool, say: Say) -> None:
    """Make `record` the current one in every copy, and move what is not part of its history into branches.

    The caller holds the lock. `small_state` says that checkpoints are small enough to be mirrored whole, as a LoRA's.
    """
    folders = before.folders
    for folder in folders:
        sweep_partials(folder)
        for name in FOLDERS:
            sweep_partials(folder / name)
        log.prepare(folder, say)

    # The entries of a run of format 1 exist only in memory until now.
    for entry in before.all_entries:
        if entry.kind == "scores" or not all(checksum.sha256 for checksum in entry.files.values()):
            entry.with_hashes().save()

    history = History(folders, record=record)
    moved: branches.Branches = {}
    for folder in folders:
        for branch, steps in branches.set_aside_branches(history, folder).items():
            if small_state:  # the mirror will move it into the run's own folder
                branch = folders[0] / branch.relative_to(folder)
            moved.setdefault(branch, set()).update(steps)
    for branch, steps in moved.items():
        went_back = before.record is not None and branch.name == branches.folder_name(before.record)
        say(branches.describe(branch, steps, went_back))

    if before.copies[0].record_error:
        say(f"{folders[0] / RECORD} was damaged, and has been written again.")
    for folder in folders:
        record.save(folder)


def _damaged_checkpoints_after(step: int, history: History) -> list[Path]:
    """Return the checkpoint folders after the newest intact step, but not those that are another branch's."""
    of_other_branches = set()
    for checkpoint in history.all_checkpoints:
        if not history.includes(checkpoint) and checkpoint.is_intact(history.check):
            of_other_branches.add(checkpoint.folder)
    damaged = []
    for run in history.folders:
        for folder_step, folder in checkpoints.folders(run).items():
            if folder_step > step and folder not in of_other_branches and checkpoints.has_only_checkpoint_files(folder):
                damaged.append(folder)
    return damaged
