"""Previews and the validation loss, from the live modules. They change nothing, and a failure only warns."""

from __future__ import annotations

from contextlib import nullcontext

from nbtrain.errors import summary
from nbtrain.families.protocol import Tensors
from nbtrain.launch import events
from nbtrain.launch.failures import is_out_of_memory
from nbtrain.launch.tasks import Assignment, Stopped
from nbtrain.pictures import save_png
from nbtrain.results.painter import Painter
from nbtrain.training.batches import Batches
from nbtrain.training.trainer import Trainer
from nbtrain.training.validation import validation_loss


class Previews:
    def __init__(self, trainer: Trainer, batches: Batches, work: Assignment) -> None:
        self.trainer, self.batches, self.texts = trainer, batches, batches.texts
        self.prompts, self.photos, self.folder = work.preview_prompts, work.photos, work.folder
        self.context = trainer.context
        self.painter = Painter(self.context, self.context.setup.preview_tile)

    def show(self, step: int) -> None:
        context, average = self.context, self.trainer.average
        if not context.team.is_main:
            return
        context.emit(events.Progress("previews"))
        try:
            with average.applied() if average else nullcontext():
                context.emit(events.Validation(step, validation_loss(self.trainer.learner, self.batches, self.photos)))
                paths = [
                    self._paint(step, index, prompt)
                    for index, prompt in enumerate(self.prompts)
                    if not context.line.stop_requested()
                ]
        except Stopped:
            pass  # the loop sees the request too, and saves
        except Exception as error:
            context.emit(events.Notice(f"The preview at step {step} failed ({summary(error)}). Training goes on."))
            if is_out_of_memory(error):
                self.painter.tile = max(32, (self.painter.tile or context.setup.resolution) // 16 * 8)
        else:
            context.emit(events.Preview(step, paths))

    def _paint(self, step: int, index: int, prompt: str) -> str:
        context, learner, seed = self.context, self.trainer.learner, self.context.job.seed + index
        with learner.predicting():
            negative = context.family.unconditional(self._text(""))
            [painting] = self.painter.paint(learner.denoiser, self._text(prompt), negative, [seed], context.sampler)
        path = self.folder / "previews" / f"step-{step}-{index}.png"
        save_png(painting.image, path, painting.notes(prompt, seed, context.sampler) | {"step": step})
        return str(path)

    def _text(self, prompt: str) -> Tensors:
        if not self.context.job.train_text_encoder:
            return self.texts[prompt]
        tokens = {part: ids.to(self.context.device) for part, ids in self.context.family.tokenize([prompt]).items()}
        return self.trainer.learner.encode_text(tokens)
