"""Run a job's stages in order. Each stage loads the models that it needs, and frees them afterwards."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nbtrain import events
from nbtrain.core.errors import DivergedError, TrainingError, UserError
from nbtrain.data.photos import Photo
from nbtrain.data.text_load import text_load, variants_each
from nbtrain.events import Stage
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.tasks import Channel, JobRequest, MakeClassImages, Stopped, Train
from nbtrain.worker import meter, startup_check
from nbtrain.worker.cache import LatentCache, TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.export import checkpoint as export
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.objectives.catalog import objective_of
from nbtrain.worker.sourced_text import EncoderInput
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.captions import CaptionVariants
from nbtrain.worker.training.class_images import gather_class_images
from nbtrain.worker.training.divergence import last_usable_step
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.loop import Loop
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.previews import Previews, texts_of
from nbtrain.worker.training.saver import Saver
from nbtrain.worker.training.text_rounds import TextRounds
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
        _class_images(context, request, TextCache(context), [])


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


def _class_images(
    context: Context, request: JobRequest, texts: TextCache, captions: list[EncoderInput]
) -> dict[str, list[Photo]]:
    """Return each class prompt's images. `captions` are encoded with the prompts, so that the encoders load once."""
    negative = []
    if request.class_prompts and context.family.base.takes_negative_prompt:
        negative.append("")
    texts.fill([*negative, *request.class_prompts, *captions])
    context.release_memory()
    return gather_class_images(context, request.own_class_images, texts)


def _variants(context: Context, request: JobRequest) -> CaptionVariants:
    job = context.job
    if job.trains_through_text:
        return CaptionVariants(job, None)
    return CaptionVariants(job, variants_each(job, context.family.base, len(request.photos)))


def _captions(context: Context, request: JobRequest) -> list[EncoderInput]:
    """Return every caption that a photo or one of the user's class images can be trained with."""
    variants = _variants(context, request)
    drops_inputs = any(objective_of(photo).input_dropout(context.job) for photo in request.photos)
    captions: list[EncoderInput] = []
    for photo in request.photos:
        own = list(variants.all_of(photo))
        if context.job.caption_dropout or drops_inputs:
            own.append("")
        for flipped in _flips(context):
            captions += [context.encoder_input(text, photo, flipped) for text in own]
    for images in request.own_class_images.values():
        for image in images:
            captions += image.captions
    return captions


def _flips(context: Context) -> tuple[bool, ...]:
    """Return whether a photo is flipped, for each way in which it is trained on."""
    if context.job.flip:
        return False, True
    return (False,)


def _preview_texts(context: Context, request: JobRequest) -> list[EncoderInput]:
    texts = []
    photos = request.validation_photos
    for index, prompt in enumerate(request.preview_prompts):
        photo = photos[index % len(photos)]
        positive, negative = texts_of(prompt, context)
        texts.append(context.encoder_input(positive, photo))
        if context.family.base.takes_negative_prompt:
            texts.append(context.encoder_input(negative, photo))
    return texts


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


def _prepare_data(context: Context, request: Train) -> tuple[Batches, Draws, TextRounds | None]:
    """Fill the caches of text, class images and latents, and return what reads from them.

    Captions that are too many for the cache are left to the rounds.
    """
    job = context.job
    base = context.family.base
    texts = TextCache(context)
    latents = LatentCache(context)
    round_size = text_load(job, base, [photo.captions for photo in request.photos]).round_size(base)
    to_encode = []
    if not job.trains_through_text:
        to_encode += _preview_texts(context, request)
        if not round_size:
            to_encode += _captions(context, request)
    class_images = _class_images(context, request, texts, to_encode)
    context.release_memory()
    views = [(photo, flipped) for photo in request.photos for flipped in _flips(context)]
    for images in class_images.values():
        views += [(image, False) for image in images]
    latents.fill(views)
    context.release_memory()

    draws = Draws(job, request.trained_photos, class_images, _variants(context, request))
    rounds = None
    if round_size:
        rounds = TextRounds(context, request, draws, round_size)

    def text_of(text: EncoderInput) -> Tensors:
        if job.trains_through_text:
            assert isinstance(text, str)
            return context.family.tokenize([text])
        if rounds and text in rounds.texts:
            return rounds.cache.read(text)
        return texts.read(text)

    return Batches(context, text_of, latents.read), draws, rounds


def _train(context: Context, request: Train, checkpoint: Checkpoint | None) -> None:
    batches, draws, rounds = _prepare_data(context, request)
    if not rounds:
        _train_round(context, request, checkpoint, batches, draws, math.inf)
        return
    # The text encoder and the model do not fit together, so each round loads the model from the last one's checkpoint.
    step = skipped = 0
    while step < context.job.steps:
        if checkpoint:
            skipped = checkpoint.state["passed_over"]
            step = checkpoint.step
        round_end = rounds.encode_from(step + skipped, context.job.steps - step)
        step = _train_round(context, request, checkpoint, batches, draws, round_end)
        context.release_memory()
        checkpoint = _newest_checkpoint(context, request)
    rounds.discard()


def _train_round(
    context: Context, request: Train, checkpoint: Checkpoint | None, batches: Batches, draws: Draws, round_end: float
) -> int:
    """Load the model, train it until the job or the round ends, and return the step that it has reached."""
    context.emit(events.Progress(Stage.LOADING))
    model = TrainingModel(context, context.load)
    if context.job.init_lora and not checkpoint:
        context.adapter.start_from(Path(context.job.init_lora), model.parts)
    trainer = Trainer(model)
    if checkpoint:
        trainer.restore(checkpoint)
    context.emit(events.Started(trainer.step, context.processes.size, not checkpoint or checkpoint.is_exact))
    context.emit(events.Progress(Stage.TRAINING, trainer.step, context.job.steps))
    meter.peak_gib(context.device)  # resets the peak, so that loading does not count toward the first step
    Loop(trainer, draws, batches, Saver(trainer, request), Previews(trainer, batches, request)).run(round_end)
    return trainer.step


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
    batches, _, rounds = _prepare_data(context, request)
    if rounds:
        rounds.encode_from(0, 1)
    context.emit(events.Progress(Stage.TRAINING))
    at_most = context.job.steps
    if unusable_step is not None:
        at_most = max(0, unusable_step - 1)
    step = context.processes.from_main(
        lambda: last_usable_step(context, request.history(), batches, request.trained_photos, at_most)
    )
    context.emit(events.Diverged(step))
    return step
