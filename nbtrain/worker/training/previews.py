"""Generate previews and the validation loss during training. They change no state, and a failure only warns."""

from __future__ import annotations

from contextlib import ExitStack

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.errors import summary
from nbtrain.core.run_folder import PREVIEWS
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.publishing.gallery import typed_prompts
from nbtrain.tasks import Stopped, Train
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
        self.segment_id = request.record.segment.id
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

    def _generate(self, step: int, index: int, prompt: str) -> str:
        context = self.context
        model = self.trainer.model
        seed = context.job.seed + index
        photo = self.photos[index % len(self.photos)]
        objective = objective_of(photo)
        sampler, source = objective.preview_inputs(
            photo, context.job, context.sampler, lambda: self.batches.latents_of(photo, False)
        )
        with model.predicting():
            text = self._text(prompt)
            negative = self.generator.negative(self._text, context.job.preview_negative_prompt)
            [result] = self.generator.generate(model.denoiser, text, negative, [seed], sampler, source)
        image, layout_notes = objective.present(result.image, self._references[photo])
        notes = result.notes(prompt, seed, sampler) | {"step": step, "leg": self.segment_id} | layout_notes
        if prompt not in typed_prompts(context.job):
            del notes["prompt"]  # it is a caption, and people pass these files on
        return str(pictures.save_new(image, self.folder / PREVIEWS / f"step-{step}-{index}.png", notes))

    def _text(self, prompt: str) -> Tensors:
        if not self.context.job.train_text_encoder:
            return self.batches.text_of(prompt)
        return self.trainer.model.encode_text(self.context.tokens(prompt))
