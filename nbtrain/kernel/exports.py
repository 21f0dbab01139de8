"""Provide a step's weights as an intact export: find it, copy it from a working copy, or write it again."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.files import sweep_abandoned
from nbtrain.core.remedies import Remedy
from nbtrain.core.run_folder import CHECKPOINTS
from nbtrain.kernel import warm_worker
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.models.base import Base
from nbtrain.models.fetch import fetch
from nbtrain.planning.setup import Setup
from nbtrain.runs import manifest
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job
from nbtrain.settings.methods import Layout
from nbtrain.tasks import Export


def chosen_step(history: History, step: int | None) -> int:
    """Return `step`, or the latest one for None. Raise `UserError` if the run has not kept it."""
    if not history.step:
        raise UserError(f"{history.folders[0]} has no saved step yet. {Remedy.TRAIN_FIRST}")
    if step is None:
        return history.step
    if not history.has_step(step):
        raise UserError(
            f"This run kept no step {step}, or it is damaged. Choose one of {history.steps}.", code="no_such_step"
        )
    return int(step)


def exported(
    history: History, step: int | None, layout: Layout, sampler: RunSampler, listener: events.Listener
) -> Entry:
    """Return the manifest entry of an intact export of that step, or of the latest one for None."""

    def say(text: str, code: str = "") -> None:
        listener(events.Notice(text, code))

    run = history.folders[0]
    chosen = chosen_step(history, step)
    for folder in history.folders:
        sweep_abandoned(folder)
    if step is None and history.recorded_step > chosen:
        text = f"Step {history.recorded_step} is damaged or missing, so these are the weights of step {chosen}."
        say(text, code="damaged_step")

    intact = history.entry(layout, chosen)
    if intact and intact.run == run:
        return intact
    for entry in history.entries(layout, chosen):
        if entry.run == run and os.path.lexists(entry.path):
            entry.save()  # if it is only in memory, the damaged file would pass for the user's
            say(f"{entry.path} is damaged, and is made again.", code="damaged_export")
            break
    if intact:  # in a working copy
        with suppress(OSError):  # the run's folder may be full
            return manifest.copy_entry(intact, run, say)
        return intact

    checkpoint = history.checkpoint(chosen)
    if not checkpoint:
        kept = history.checkpoint_steps()
        fix = f"Restore {run / CHECKPOINTS}, or take the step's usual export."
        if kept:
            fix = f"Choose one of {kept}."
        raise UserError(f"Step {chosen} has no intact checkpoint to make this from. {fix}")
    try:
        _export_checkpoint(checkpoint, history.record_at(chosen), layout, sampler, listener)
    finally:
        sweep_abandoned(run)  # the worker may have been killed
    written = History([run], record=history.record).entry(layout, chosen)
    if not written:
        raise UserError(f"The export did not arrive whole in {run}. Check that it has room, and try again.")
    return written


def _export_checkpoint(
    checkpoint: Checkpoint, record: Record, layout: Layout, sampler: RunSampler, listener: events.Listener
) -> None:
    """Have the warm worker write a checkpoint in that layout. `record` has the settings that it was trained with."""
    sampler.require_own_base()
    setup = Setup(record.resolution, precision=record.plan["precision"])
    job = sampler.job.replace(**record.adjustable_settings)
    base = sampler.base
    if layout == "folder" and base.spec.streamed_parts:
        base = _with_makers_parts(base, job, listener)
    request = Export(setup, job, base, sampler.run, record, checkpoint, layout)
    if layout != "lora":
        warm_worker.release()  # a whole model needs the RAM
    warm_worker.run(request, listener)


def _with_makers_parts(base: Base, job: Job, listener: events.Listener) -> Base:
    """Return a transformer whose other parts are all in its diffusers folder, to be copied from there."""
    if job.vae or job.text_encoder:
        raise UserError(
            'This run has a vae or a text_encoder of its own, which a folder would lack. Use layout="single_file".',
            code="folder_needs_own_parts",
        )
    denoiser = base.spec.denoiser
    whole = replace(base, parts={part: file for part, file in base.parts.items() if part == denoiser})
    if whole.parts == base.parts:
        return base
    listener(events.Notice("A diffusers folder needs the maker's own text encoder, which is downloaded for it."))
    return fetch(whole, job)
