"""Generate previews and the validation loss during training. They change no state, and a failure only warns."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from dataclasses import replace

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.errors import summary
from nbtrain.core.prompt_weights import Text
from nbtrain.core.run_folder import PREVIEWS
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.publishing.gallery import typed_prompts
from nbtrain.settings.preview_prompts import PreviewPrompt
from nbtrain.tasks import Stopped, Train
from nbtrain.worker.context import Context
from nbtrain.worker.failures import is_out_of_memory
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.inference.generator import ImageGenerator
from nbtrain.worker.objectives.catalog import objective_of
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.trainer import Trainer
from nbtrain.worker.training.validation import validation_loss


class Previews:
    """The previews of one training job."""

    def __init__(self, trainer: Trainer, batches: Batches, request: Train) -> None:
        self.trainer = trainer
        self.batches = batches
        self.prompts = request.preview_prompts
        self.photos = request.validation_photos
        self.folder = request.folder
        self.context = trainer.context
        self.record = request.record
        self.generator = ImageGenerator(self.context, self.context.setup.preview_tile)
        # These are read at the start, since the photos' folder may be gone by the first preview.
        reader = PhotoReader(self.context.job, self.context.setup.resolution)
        shown = self.photos[: len(self.prompts)]
        self._references = {photo: objective_of(photo).reference_images(photo, reader) for photo in shown}

    def show(self, step: int) -> None:
        """Report the validation loss, and save one image for each preview prompt."""
        context = self.context
        average = self.trainer.average
        if not context.processes.is_main:
            return
        context.emit(events.Progress(Stage.PREVIEWS))
        try:
            with ExitStack() as stack:
                if average:
                    stack.enter_context(average.applied())
                context.emit(events.Validation(step, validation_loss(self.trainer.model, self.batches, self.photos)))
                paths = []
                for index, prompt in enumerate(self.prompts):
                    if not context.channel.stop_requested():
                        paths.append(self._generate(step, index, prompt))
        except Stopped:
            pass  # the loop sees the request too, and saves
        except Exception as error:
            context.emit(
                events.Notice(
                    f"The preview at step {step} failed ({summary(error)}). Training goes on.", code="preview_failed"
                )
            )
            if is_out_of_memory(error):
                # Try the next preview with half the tile size, in multiples of 8.
                tile = self.generator.tile or context.setup.resolution
                self.generator.tile = max(32, tile // 16 * 8)
        else:
            context.emit(events.Preview(step, paths))

    def _generate(self, step: int, index: int, prompt: PreviewPrompt) -> str:
        context = self.context
        model = self.trainer.model
        options = prompt.options
        seed = context.job.seed + index if options.seed is None else options.seed
        changes = options.model_dump(include={"width", "height", "steps", "guidance"}, exclude_none=True)
        photo = self.photos[index % len(self.photos)]
        objective = objective_of(photo)
        sampler, sources = objective.preview_inputs(
            photo, context.job, replace(context.sampler, **changes), lambda: self.batches.latents_of(photo, False)
        )
        positive_text, negative_text = texts_of(prompt, context)
        with model.predicting():
            text_of = functools.partial(self._text, photo)
            text = text_of(positive_text)
            negative = self.generator.negative(text_of, negative_text)
            [result] = self.generator.generate(model.denoiser, text, negative, [seed], sampler, sources)

        image, layout_notes = objective.present(result.image, self._references[photo])
        notes = result.notes(prompt.text, seed, sampler) | layout_notes
        notes |= {"step": step, "leg": self.record.segment.id, "base_identity": self.record.base.identity}
        if negative_text:
            notes["negative_prompt"] = _negative_prompt(prompt, context)
        if prompt.text not in typed_prompts(context.job):
            del notes["prompt"]  # it is a caption, and people pass these files on
        return str(pictures.save_new(image, self.folder / PREVIEWS / f"step-{step}-{index}.png", notes))

    def _text(self, photo: Photo, prompt: Text) -> Tensors:
        if not self.context.job.trains_through_text:
            return self.batches.text_of(self.context.encoder_input(prompt, photo))
        return self.trainer.model.encode_text(self.context.tokens(prompt))


def texts_of(prompt: PreviewPrompt, context: Context) -> tuple[Text, Text]:
    """Return what the text encoder reads for a preview: its prompt, and its negative prompt, which may be empty."""
    negative = context.read_prompt(_negative_prompt(prompt, context))
    if prompt.is_typed:
        return context.read_prompt(prompt.text), negative
    return prompt.text, negative


def _negative_prompt(prompt: PreviewPrompt, context: Context) -> str:
    return prompt.options.negative_prompt or context.job.preview_negative_prompt or ""
