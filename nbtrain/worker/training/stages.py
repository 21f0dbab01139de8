"""Run a job's stages in order. Each stage loads the models that it needs, and frees them afterwards."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nbtrain import events
from nbtrain.core.errors import DivergedError, TrainingError, UserError
from nbtrain.events import Stage
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.tasks import Channel, Encode, JobRequest, MakeClassImages, Stopped, Train
from nbtrain.worker import meter, startup_check
from nbtrain.worker.cache import TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.export import checkpoint as export
from nbtrain.worker.training import inputs
from nbtrain.worker.training.class_images import gather_class_images
from nbtrain.worker.training.divergence import last_usable_step
from nbtrain.worker.training.length import Length
from nbtrain.worker.training.loop import Loop
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.previews import Previews
from nbtrain.worker.training.saver import Saver
from nbtrain.worker.training.tracking import tracked
from nbtrain.worker.training.trainer import Trainer


def train(request: Train, channel: Channel) -> None:
    """Answer a `Train` request. If training diverges, raise an error that says where the run can continue."""
    with _opened(request, channel) as opened, tracked(opened, request.folder) as context:
        try:
            _train_and_export(context, request)
            return
        except DivergedError as error:
            problem = str(error)
            unusable_step = error.step
        # This is outside the handler, whose traceback keeps the model in memory.
        usable = request.history().checkpoint(at_most=_roll_back(context, request, unusable_step))
        fix = "Set a lower learning_rate"
        if context.setup.precision != "fp32":
            fix += ' or precision = "fp32"'
        if usable:
            then = (
                f"it goes on from step {usable.step}, the last sound one, or from an earlier one that from_step names"
            )
        else:
            then = "it starts from step 0, since no checkpoint is sound"
        raise TrainingError(f"{problem} {fix}, and run the job again: {then}.", code="diverged")


def make_class_images(request: MakeClassImages, channel: Channel) -> None:
    """Answer a `MakeClassImages` request, which fills the cache of class images without training."""
    with _opened(request, channel) as context:
        texts = TextCache(context)
        texts.fill(inputs.class_texts(context, request))
        context.release_memory()
        gather_class_images(context, request.own_class_images, texts)


def encode(request: Encode, channel: Channel) -> None:
    """Answer an `Encode` request, which does the part of the preparation that needs no denoiser."""
    with _opened(request, channel) as context:
        inputs.encode_texts(context, request)
        inputs.encode_pictures(context, request, request.own_class_images)


@contextmanager
def _opened(request: JobRequest, channel: Channel) -> Iterator[Context]:
    """Check the installation, and yield the job's context with its memory limit in force."""
    channel.emit(events.Progress(Stage.CHECKING_INSTALLATION))
    context = Context.of(request, channel)
    startup_check.require_working_setup(channel, context.setup, context.device)
    # Under torchrun each process planned for itself, and the first one's plan holds.
    setup = context.processes.gather([request.setup])[0]
    context = startup_check.with_working_patches(replace(context, setup=setup))
    with context.within_limits():
        yield context


def _train_and_export(context: Context, request: Train) -> None:
    job = context.job
    checkpoint = _newest_checkpoint(context, request)
    saved_step = checkpoint.step if checkpoint else 0
    if saved_step < request.record.segment.start:
        raise UserError(
            f"The checkpoint of step {request.record.segment.start} can no longer be read. Run the job again."
        )
    try:
        if checkpoint and checkpoint.step == job.steps:
            context.emit(events.Started(checkpoint.step, context.processes.size, checkpoint.is_exact))
        else:
            _train(context, request, checkpoint)
    except Stopped:
        # A LoRA is written in a moment. A full model is exported when it is first asked for.
        if job.training_method.has_small_state:
            _export(context, request)
        raise
    _export(context, request)


def _newest_checkpoint(context: Context, request: Train) -> Checkpoint | None:
    """Return the checkpoint to resume from, as the first process sees it.

    Under torchrun, only that process's supervisor has prepared the folder.
    """
    return context.processes.from_main(lambda: request.history().checkpoint())


def _train(context: Context, request: Train, checkpoint: Checkpoint | None) -> None:
    batches, draws, rounds = inputs.prepare(context, request)
    length = Length(context, request)

    def loaded_loop(start: Checkpoint | None) -> Loop:
        trainer = _load_trainer(context, start)
        return Loop(trainer, draws, batches, Saver(trainer, request), Previews(trainer, batches, request), length)

    if not rounds:
        loaded_loop(checkpoint).run()
        return
    # The text encoder and the model do not fit together, so each round loads the model from the last one's checkpoint.
    while not checkpoint or checkpoint.step < length.steps:
        step = skipped = 0
        if checkpoint:
            step = checkpoint.step
            skipped = checkpoint.state["passed_over"]
        began = time.perf_counter()
        round_end = rounds.encode_from(step + skipped, length.steps - step)
        loop = loaded_loop(checkpoint)
        length.reloading_seconds = (time.perf_counter() - began) / (round_end - step - skipped)
        loop.run(round_end)
        del loop  # frees the model
        context.release_memory()
        checkpoint = _newest_checkpoint(context, request)
    rounds.discard()


def _load_trainer(context: Context, checkpoint: Checkpoint | None) -> Trainer:
    """Load the model and any checkpoint, and report that training starts."""
    context.emit(events.Progress(Stage.LOADING))
    model = TrainingModel(context, context.load)
    if context.job.init_lora and not checkpoint:
        context.adapter.start_from(Path(context.job.init_lora), model.parts)
    trainer = Trainer(model)
    if checkpoint:
        trainer.restore(checkpoint)
    context.emit(events.Started(trainer.step, context.processes.size, not checkpoint or checkpoint.is_exact))
    meter.peak_gib(context.device)  # resets the peak, so that loading does not count toward the first step
    return trainer


def _export(context: Context, request: Train) -> None:
    """Export the newest checkpoint unless that is done already. If it has diverged, every process raises."""
    context.release_memory()
    checkpoint = _newest_checkpoint(context, request)
    problems = []
    if checkpoint and context.processes.is_main:
        try:
            if not request.history().entry(context.job.training_method.usual_layout, checkpoint.step):
                export.export_checkpoint(context, request.record, checkpoint, request.folder)
        except DivergedError as error:
            problems.append((str(error), error.step))
    for problem in context.processes.gather(problems):
        raise DivergedError(*problem)


def _roll_back(context: Context, request: Train, unusable_step: int | None) -> int:
    """Find the last usable step after divergence, report it to the kernel, and return it."""
    context.release_memory()
    batches, _, rounds = inputs.prepare(context, request)
    if rounds:
        rounds.encode_from(0, 1)
    context.emit(events.Progress(Stage.TRAINING))
    at_most: int = request.record.job["steps"]
    if unusable_step is not None:
        at_most = max(0, unusable_step - 1)
    step = context.processes.from_main(
        lambda: last_usable_step(context, request.history(), batches, request.trained_photos, at_most)
    )
    context.emit(events.Diverged(step))
    return step
