"""Decide which checkpoints a run keeps: the last two, the best, and an even spread of the others."""

from __future__ import annotations

from contextlib import suppress

from nbtrain.core.files import read_json
from nbtrain.runs import replay
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.checksums import QuickCheck
from nbtrain.runs.history import History
from nbtrain.settings.job import Job

_LATEST_KEPT = 2


def prune(oldest_first: list[Checkpoint], history: History, job: Job) -> None:
    """Delete those of one folder's checkpoints that the run does not keep.

    While the loss has blown up, the last checkpoint from before that stays too, since the run may have to go back.
    """
    if not oldest_first:
        return
    newest = oldest_first[-1]
    calm_steps = [one.step for one in oldest_first if one.step <= newest.calm_step]
    kept_steps = {max(calm_steps, default=0), *best_steps(history, job, oldest_first)}
    gap = spacing(job, newest.step)
    check = QuickCheck()
    intact = 0
    for checkpoint in reversed(oldest_first):
        if intact < _LATEST_KEPT:
            if checkpoint.is_intact(check):
                intact += 1
            continue
        is_in_the_spread = gap and checkpoint.step % gap == 0
        if not is_in_the_spread and checkpoint.step not in kept_steps:
            checkpoint.discard()


def spacing(job: Job, last_step: int) -> int:
    """Return the steps between the checkpoints that are kept of a run that long, or 0 if none are.

    The gap doubles as the run grows, so that the checkpoints that stay are still evenly spread.
    """
    gap = job.kept_every
    if not gap or job.keep_checkpoints == "all":
        return gap
    while last_step // gap > job.keep_checkpoints:
        gap *= 2
    return gap


def most_kept(job: Job) -> int:
    """Return the most checkpoints that the job ever keeps, without the last two."""
    if not job.kept_every:
        return 0
    scheduled = job.steps // job.kept_every
    if job.keep_checkpoints == "all":
        return scheduled
    return min(scheduled, job.keep_checkpoints + 1)  # the spread, and the best


def best_steps(history: History, job: Job, checkpoints: list[Checkpoint]) -> set[int]:
    """Return the step that scoring recommended, and for pairs the checkpoint with the lowest loss on held-out ones."""
    steps = set()
    for entry in history.all_entries:
        if entry.kind == "scores":
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                steps.add(int(read_json(entry.path)["best"]))
    if job.objective.has_right_answers and job.kept_every:
        losses = replay.losses(history.folders, history.require_record())["Validation"]
        measured = [one.step for one in checkpoints if one.step in losses]
        if measured:
            steps.add(min(measured, key=losses.__getitem__))
    return steps
