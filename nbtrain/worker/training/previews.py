"""Previews and the validation loss, from the live modules. They change nothing, and a failure only warns."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

from PIL import Image

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.errors import summary
from nbtrain.core.run_folder import PREVIEWS
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.publishing.gallery import typed_prompts
from nbtrain.tasks import Stopped, Train
from nbtrain.worker.failures import is_out_of_memory
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.inference.generator import ImageGenerator
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.trainer import Trainer
from nbtrain.worker.training.validation import validation_loss


class Previews:
    def __init__(self, trainer: Trainer, batches: Batches, request: Train) -> None:
        self.trainer, self.batches = trainer, batches
        self.prompts, self.photos, self.folder = request.preview_prompts, request.validation_photos, request.folder
        self.context, self.leg = trainer.context, request.record.segment.id
        self.generator = ImageGenerator(self.context, self.context.setup.preview_tile)
        self._sides: dict[Photo, tuple[Image.Image, Image.Image]] = {}
        if self.context.job.has_pairs:  # now, since their folder may be gone by the first preview
            reader = PhotoReader(self.context.job, self.context.setup.resolution)
            shown = self.photos[: len(self.prompts)]
            self._sides = {pair: (reader.source_crop(pair), reader.crop(pair)) for pair in shown}

    def show(self, step: int) -> None:
        context, average = self.context, self.trainer.average
        if not context.processes.is_main:
            return
        context.emit(events.Progress(Stage.PREVIEWS))
        try:
            with average.applied() if average else nullcontext():
                context.emit(events.Validation(step, validation_loss(self.trainer.model, self.batches, self.photos)))
                paths = [
                    self._generate(step, index, prompt)
                    for index, prompt in enumerate(self.prompts)
                    if not context.channel.stop_requested()
                ]
        except Stopped:
            pass  # the loop sees the request too, and saves
        except Exception as error:
            context.emit(events.Notice(f"The preview at step {step} failed ({summary(error)}). Training goes on."))
            if is_out_of_memory(error):
                self.generator.tile = max(32, (self.generator.tile or context.setup.resolution) // 16 * 8)
        else:
            context.emit(events.Preview(step, paths))

    def _generate(self, step: int, index: int, prompt: str) -> str:
        context, model, seed = self.context, self.trainer.model, self.context.job.seed + index
        pair, sampler, source = self.photos[index % len(self.photos)], context.sampler, None
        if pair.is_paired:
            source = self.batches.latents_of(pair, False)["source"]
            sampler = replace(sampler, width=pair.bucket[0], height=pair.bucket[1])
        with model.predicting():
            text, negative = (
                self._text(prompt),
                self.generator.negative(self._text, context.job.preview_negative_prompt),
            )
            [result] = self.generator.generate(model.denoiser, text, negative, [seed], sampler, source)
        image = result.image
        notes = result.notes(prompt, seed, sampler) | {"step": step, "leg": self.leg}
        if prompt not in typed_prompts(context.job):
            del notes["prompt"]  # it is a caption, and people pass these files on
        if pair.is_paired:
            before, truth = self._sides[pair]
            image = pictures.side_by_side([before, image, truth])
            notes[pictures.PAIR] = "source, result, truth"
        return str(pictures.save_new(image, self.folder / PREVIEWS / f"step-{step}-{index}.png", notes))

    def _text(self, prompt: str) -> Tensors:
        if not self.context.job.train_text_encoder:
            return self.batches.text_of(prompt)
        return self.trainer.model.encode_text(self.context.tokens(prompt))
