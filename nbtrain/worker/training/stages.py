"""A job from start to end, inside the worker. Each stage loads what it needs and lets it go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.data.photos import Photo
from nbtrain.events import Stage
from nbtrain.runs import checkpoints
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.tasks import Channel, JobRequest, MakeClassImages, Stopped, Train
from nbtrain.worker import meter, startup_check
from nbtrain.worker.cache import LatentCache, TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.export import checkpoint as export
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.class_images import gather_class_images
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.loop import Loop
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.previews import Previews
from nbtrain.worker.training.saver import Saver
from nbtrain.worker.training.tracking import tracked
from nbtrain.worker.training.trainer import Trainer


def train(request: Train, channel: Channel) -> None:
    with _opened(request, channel) as opened, tracked(opened, request.folder) as context:
        job, folders = context.job, [request.folder, *filter(None, [request.mirror])]
        checkpoint = checkpoints.newest_intact(folders, lambda text: channel.emit(events.Notice(text)))
        if checkpoint and checkpoint.step > job.steps:
            raise UserError(
                f"The run is already at step {checkpoint.step}. Set steps to at least that, or choose another output."
            )
        try:
            if checkpoint and checkpoint.step == job.steps:
                channel.emit(events.Started(checkpoint.step, context.processes.size, checkpoint.is_exact))
            else:
                _train(context, request, checkpoint)
        except Stopped:
            # A LoRA is written in a moment. A full model is exported when it is first asked for.
            if job.training_method.has_small_state:
                _export(context, request)
            raise
        _export(context, request)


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


def _cached_captions(context: Context, request: JobRequest) -> list[str]:
    """What the loop and its previews read from the cache."""
    if context.job.train_text_encoder:
        return []
    captions = [*(photo.caption for photo in request.photos), *request.preview_prompts]
    if context.job.caption_dropout or (request.preview_prompts and context.family.base.takes_negative_prompt):
        captions.append("")
    return captions


def _train(context: Context, request: Train, checkpoint: Checkpoint | None) -> None:
    job, texts, latents = context.job, TextCache(context), LatentCache(context)
    class_images = _class_images(context, request, texts, _cached_captions(context, request))
    context.release_memory()
    flips = (False, True) if job.flip else (False,)
    views = [(photo, flipped) for photo in request.photos for flipped in flips]
    latents.fill(views + [(image, False) for images in class_images.values() for image in images])
    context.release_memory()

    context.emit(events.Progress(Stage.LOADING))
    trainer = Trainer(TrainingModel(context, context.load))
    if checkpoint:
        trainer.restore(checkpoint)
    context.emit(events.Started(trainer.step, context.processes.size, not checkpoint or checkpoint.is_exact))
    context.emit(events.Progress(Stage.TRAINING, trainer.step, job.steps))
    meter.peak_gib(context.device)
    text_of = (lambda caption: context.family.tokenize([caption])) if job.train_text_encoder else texts.read
    batches, draws = Batches(context, text_of, latents.read), Draws(job, request.photos, class_images)
    Loop(trainer, draws, batches, Saver(trainer, request.folder), Previews(trainer, batches, request)).run()


def _export(context: Context, request: Train) -> None:
    context.release_memory()
    if context.processes.is_main and (
        checkpoint := checkpoints.newest_intact([request.folder, *filter(None, [request.mirror])])
    ):
        export.export_checkpoint(context, checkpoint, request.folder)
    context.processes.gather([None])
