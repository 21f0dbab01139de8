"""A job from start to end, inside the worker. Each stage loads what it needs and lets it go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nbtrain import events
from nbtrain.core.errors import DivergedError, TrainingError, UserError
from nbtrain.data.photos import Photo
from nbtrain.data.text_load import variants_each
from nbtrain.events import Stage
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.tasks import Channel, JobRequest, MakeClassImages, Stopped, Train
from nbtrain.worker import meter, startup_check
from nbtrain.worker.adapters.weights import start_from
from nbtrain.worker.cache import LatentCache, TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.export import checkpoint as export
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.captions import Variants
from nbtrain.worker.training.class_images import gather_class_images
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.loop import Loop
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.previews import Previews
from nbtrain.worker.training.saver import Saver
from nbtrain.worker.training.soundness import last_sound_step
from nbtrain.worker.training.tracking import tracked
from nbtrain.worker.training.trainer import Trainer


def train(request: Train, channel: Channel) -> None:
    with _opened(request, channel) as opened, tracked(opened, request.folder) as context:
        try:
            _train_and_export(context, request)
            return
        except DivergedError as error:
            problem, useless = str(error), error.step
        # Outside the handler, whose traceback holds the model.
        sound = request.history().checkpoint(at_most=_go_back(context, request, useless))
        precision = "" if context.setup.precision == "fp32" else ' or precision = "fp32"'
        then = (
            f"it goes on from step {sound.step}, the last sound one, or from an earlier one that from_step names"
            if sound
            else "it starts from step 0, since no checkpoint is sound"
        )
        raise TrainingError(f"{problem} Set a lower learning_rate{precision}, and run the job again: {then}.")


def make_class_images(request: MakeClassImages, channel: Channel) -> None:
    with _opened(request, channel) as context:
        _class_images(context, request, TextCache(context), [])


@contextmanager
def _opened(request: JobRequest, channel: Channel) -> Iterator[Context]:
    channel.emit(events.Progress(Stage.CHECKING_INSTALLATION))
    context = Context.of(request, channel)
    startup_check.require_working_setup(channel, context.setup, context.device)
    # Under torchrun each process planned for itself, and the first one's plan holds.
    context = startup_check.with_sound_patches(replace(context, setup=context.processes.gather([request.setup])[0]))
    with context.within_limits():
        yield context


def _class_images(
    context: Context, request: JobRequest, texts: TextCache, captions: list[str]
) -> dict[str, list[Photo]]:
    """Text comes first, `captions` too, so that the encoders are loaded once."""
    negative = [""] if request.class_prompts and context.family.base.takes_negative_prompt else []
    texts.fill([*negative, *request.class_prompts, *captions])
    context.release_memory()
    return gather_class_images(context, request.own_class_images, texts)


def _variants(context: Context, request: JobRequest) -> Variants:
    job = context.job
    return Variants(
        job, None if job.train_text_encoder else variants_each(job, context.family.base, len(request.photos))
    )


def _cached_captions(context: Context, request: JobRequest) -> list[str]:
    """What the loop and its previews read from the cache."""
    if context.job.train_text_encoder:
        return []
    variants, negative = _variants(context, request), context.job.preview_negative_prompt
    captions = [text for photo in request.photos for text in variants.all_of(photo)]
    captions += [text for own in request.own_class_images.values() for image in own for text in image.captions]
    captions += [*request.preview_prompts, *([negative] if negative and request.preview_prompts else [])]
    if (
        context.job.caption_dropout
        or context.job.source_dropout
        or (request.preview_prompts and context.family.base.takes_negative_prompt)
    ):
        captions.append("")
    return captions


def _train_and_export(context: Context, request: Train) -> None:
    job, checkpoint = context.job, _newest_checkpoint(context, request)
    if (checkpoint.step if checkpoint else 0) < request.record.segment.start:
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
    """The first process chooses, since under torchrun only its supervisor has prepared the folder."""
    return context.processes.from_main(lambda: request.history().checkpoint())


def _encoded(context: Context, request: Train) -> tuple[Batches, Draws]:
    job, texts, latents = context.job, TextCache(context), LatentCache(context)
    class_images = _class_images(context, request, texts, _cached_captions(context, request))
    context.release_memory()
    flips = (False, True) if job.flip else (False,)
    views = [(photo, flipped) for photo in request.photos for flipped in flips]
    latents.fill(views + [(image, False) for images in class_images.values() for image in images])
    context.release_memory()
    text_of = (lambda caption: context.family.tokenize([caption])) if job.train_text_encoder else texts.read
    return Batches(context, text_of, latents.read), Draws(
        job, request.trained_photos, class_images, _variants(context, request)
    )


def _train(context: Context, request: Train, checkpoint: Checkpoint | None) -> None:
    batches, draws = _encoded(context, request)
    context.emit(events.Progress(Stage.LOADING))
    model = TrainingModel(context, context.load)
    if context.job.init_lora and not checkpoint:
        start_from(Path(context.job.init_lora), model.parts, context.job, context.family.base)
    trainer = Trainer(model)
    if checkpoint:
        trainer.restore(checkpoint)
    context.emit(events.Started(trainer.step, context.processes.size, not checkpoint or checkpoint.is_exact))
    context.emit(events.Progress(Stage.TRAINING, trainer.step, context.job.steps))
    meter.peak_gib(context.device)
    Loop(trainer, draws, batches, Saver(trainer, request), Previews(trainer, batches, request)).run()


def _export(context: Context, request: Train) -> None:
    context.release_memory()
    checkpoint, problems = _newest_checkpoint(context, request), []
    if checkpoint and context.processes.is_main:
        try:
            if not request.history().entry(context.job.training_method.usual_layout, checkpoint.step):
                export.export_checkpoint(context, request.record, checkpoint, request.folder)
        except DivergedError as error:
            problems.append((str(error), error.step))
    for problem in context.processes.gather(problems):
        raise DivergedError(*problem)


def _go_back(context: Context, request: Train, useless: int | None) -> int:
    context.release_memory()
    batches, _ = _encoded(context, request)
    context.emit(events.Progress(Stage.TRAINING))
    at_most = context.job.steps if useless is None else max(0, useless - 1)
    sound = context.processes.from_main(
        lambda: last_sound_step(context, request.history(), batches, request.trained_photos, at_most)
    )
    context.emit(events.Diverged(sound))
    return sound
