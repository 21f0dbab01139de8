"""A job from start to end, inside the worker. Each stage loads what it needs and lets it go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.data.photos import Photo
from nbtrain.runs import checkpoints
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.tasks import Assignment, Channel, Stopped
from nbtrain.worker import meter, startup_check
from nbtrain.worker.cache import LatentCache, TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.export import checkpoint as export
from nbtrain.worker.families import open_family
from nbtrain.worker.processes import Processes
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.class_images import gather_class_images
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.loop import Loop
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.previews import Previews
from nbtrain.worker.training.saver import Saver
from nbtrain.worker.training.tracking import tracked
from nbtrain.worker.training.trainer import Trainer


def train(channel: Channel, work: Assignment) -> None:
    with _opened(channel, work) as opened, tracked(opened, work.folder) as context:
        job, folders = context.job, [work.folder, *filter(None, [work.mirror])]
        checkpoint = checkpoints.newest_intact(folders, lambda text: channel.emit(events.Notice(text)))
        if checkpoint and checkpoint.step > job.steps:
            raise UserError(
                f"The run is already at step {checkpoint.step}. Set steps to at least that, or choose another output."
            )
        try:
            if checkpoint and checkpoint.step == job.steps:
                channel.emit(events.Started(checkpoint.step, context.processes.size, checkpoint.is_exact))
            else:
                _train(context, work, checkpoint)
        except Stopped:
            # A LoRA is written in a moment. A full model is exported when it is first asked for.
            if job.method == "lora":
                _export(context, work)
            raise
        _export(context, work)


def cache_priors(channel: Channel, work: Assignment) -> None:
    with _opened(channel, work) as context:
        _class_images(context, work, TextCache(context), [])


@contextmanager
def _opened(channel: Channel, work: Assignment) -> Iterator[Context]:
    channel.emit(events.Progress("checking the installation"))
    processes = Processes(work.setup)
    startup_check.require_working_setup(channel, work.setup, processes.device)
    # Under torchrun each process planned for itself, and the first one's plan holds.
    setup = processes.gather([work.setup])[0]
    with meter.limited(processes.device, setup.memory_limit):
        yield Context(work.job, setup, open_family(work.base), processes, channel)


def _class_images(
    context: Context, work: Assignment, texts: TextCache, more_captions: list[str]
) -> dict[str, list[Photo]]:
    texts.fill(["", *work.class_prompts, *more_captions] if work.class_prompts or more_captions else [])
    context.release_memory()
    return gather_class_images(context, work.own_class_images, texts)


def _train(context: Context, work: Assignment, checkpoint: Checkpoint | None) -> None:
    job, texts, latents = context.job, TextCache(context), LatentCache(context)
    captions = [] if job.train_text_encoder else [*(photo.caption for photo in work.photos), *work.preview_prompts]
    class_images = _class_images(context, work, texts, captions)
    context.release_memory()
    views = [(photo, flipped) for photo in work.photos for flipped in (False, True)[: 1 + job.flip]]
    latents.fill(views + [(image, False) for images in class_images.values() for image in images])
    context.release_memory()

    context.emit(events.Progress("loading the model"))
    trainer = Trainer(TrainingModel(context, context.load))
    if checkpoint:
        trainer.restore(checkpoint)
    context.emit(events.Started(trainer.step, context.processes.size, not checkpoint or checkpoint.is_exact))
    context.emit(events.Progress("training", trainer.step, job.steps))
    meter.peak_gib(context.device)
    batches, draws = Batches(context, texts, latents), Draws(job, work.photos, class_images)
    Loop(trainer, draws, batches, Saver(trainer, work.folder), Previews(trainer, batches, work)).run()


def _export(context: Context, work: Assignment) -> None:
    context.release_memory()
    if context.processes.is_main and (
        checkpoint := checkpoints.newest_intact([work.folder, *filter(None, [work.mirror])])
    ):
        export.export_checkpoint(context, checkpoint, work.folder)
    context.processes.gather([None])
