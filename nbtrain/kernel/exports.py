"""A step's weights as a file that matches the manifest: found, fetched from the working copy, or made again."""

from __future__ import annotations

import os
from contextlib import suppress

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.files import sweep_abandoned
from nbtrain.core.remedies import Remedy
from nbtrain.core.run_folder import CHECKPOINTS
from nbtrain.kernel.run_tasks import RunTasks
from nbtrain.runs import manifest
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.settings.methods import Layout


def chosen_step(history: History, step: int | None) -> int:
    if not history.step:
        raise UserError(f"{history.folders[0]} has no saved step yet. {Remedy.TRAIN_FIRST}")
    if step is not None and not history.has(step):
        raise UserError(f"This run kept no step {step}, or it is damaged. Choose one of {history.steps}.")
    return history.step if step is None else int(step)


def exported(history: History, step: int | None, layout: Layout, tasks: RunTasks, listener: events.Listener) -> Entry:
    def say(text: str) -> None:
        listener(events.Notice(text))

    run, chosen = history.folders[0], chosen_step(history, step)
    for folder in history.folders:
        sweep_abandoned(folder)
    if step is None and history.recorded_step > chosen:
        say(f"Step {history.recorded_step} is damaged or missing, so these are the weights of step {chosen}.")
    found = history.entry(layout, chosen)
    if found and found.run == run:
        return found
    for entry in history.entries(layout, chosen):
        if entry.run == run and os.path.lexists(entry.path):
            entry.save()  # format 1 has none on disk, and its damaged file would pass for the user's
            say(f"{entry.path} is damaged, and is made again.")
            break
    if found:
        with suppress(OSError):  # the run's folder may be full
            return manifest.carry(found, run, say)
        return found
    checkpoint = history.checkpoint(chosen)
    if not checkpoint:
        kept = history.checkpoint_steps()
        fix = f"Choose one of {kept}." if kept else f"Restore {run / CHECKPOINTS}, or take the step's usual export."
        raise UserError(f"Step {chosen} has no intact checkpoint to make this from. {fix}")
    try:
        tasks.export(checkpoint, history.record_at(chosen), layout, listener)
    finally:
        sweep_abandoned(run)  # the worker may have been killed
    made = History([run], record=history.record).entry(layout, chosen)
    if not made:
        raise UserError(f"The export did not arrive whole in {run}. Check that it has room, and try again.")
    return made
