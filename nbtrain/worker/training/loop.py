"""The training loop."""

from __future__ import annotations

import math
import time
from dataclasses import replace

import torch

from nbtrain import events
from nbtrain.core.errors import DivergedError, Fp16OverflowError
from nbtrain.events import Stage
from nbtrain.tasks import Stopped
from nbtrain.worker import meter
from nbtrain.worker.training.agreement import LEAST_LOSS_SCALE, require_agreement
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.draws import Draw, Draws, into_passes
from nbtrain.worker.training.previews import Previews
from nbtrain.worker.training.saver import Saver
from nbtrain.worker.training.schedule import rate_factor
from nbtrain.worker.training.trainer import Trainer
from nbtrain.worker.training.validation import validation_loss

MOST_BAD_LOSSES = 5
MOST_OVERFLOWS = 24
WILD_LOSS = 5.0  # predicting nothing at all scores 1 to 2


class Loop:
    def __init__(self, trainer: Trainer, draws: Draws, batches: Batches, saver: Saver, previews: Previews) -> None:
        self.trainer, self.draws, self.batches, self.saver, self.previews = trainer, draws, batches, saver, previews
        self.context, self.first_step = trainer.context, trainer.step
        self.stop = self.save_due = self.has_sunk = False

    def run(self) -> None:
        trainer, job = self.trainer, self.context.job
        if self.context.may_overflow:
            self._try_fp16()
        self._try_hardest_step()
        while trainer.step < job.steps and not self.stop:
            began, rate = time.perf_counter(), job.learning_rate * rate_factor(job, trainer.step)
            loss = self._find_gradients()
            trainer.update()
            step, last = trainer.step, trainer.step == job.steps
            self.context.emit(
                events.Step(
                    step, job.steps, loss, rate, time.perf_counter() - began, meter.peak_gib(self.context.device)
                )
            )
            if last or self.stop:
                self.saver.save_or_wait()
            elif self.save_due or (job.checkpoint_every and step % job.checkpoint_every == 0):
                self.saver.save()
            if job.preview_every and (last or step % job.preview_every == 0) and not self.stop:
                self.previews.show(step)
        if trainer.step < job.steps:
            raise Stopped

    def _find_gradients(self) -> float:
        """Run passes until the gradients are finite. Until then the step, the schedule and the average stand still."""
        trainer, bad_losses = self.trainer, 0
        for _ in range(MOST_OVERFLOWS):
            loss, norm = self._measure(self.draws.step(trainer.step + trainer.passed_over))
            trainer.scaler.update()
            if math.isfinite(loss) and math.isfinite(norm):
                if loss < WILD_LOSS * (1 + self.context.job.prior_weight):
                    trainer.calm_step = trainer.step
                return loss
            trainer.drop_gradients()
            # After an overflow the same pictures are tried at a lower loss scale; otherwise they are passed over.
            tries_again = math.isfinite(loss) and trainer.scaler.is_enabled()
            if self.context.may_overflow and (not tries_again or self._is_scale_low()):
                break
            if tries_again:
                self._heed_loss_scale()
            else:
                trainer.passed_over += 1
                bad_losses += 1
                if bad_losses == MOST_BAD_LOSSES:
                    break
        if self.context.may_overflow:
            self.saver.rescue()
            raise Fp16OverflowError
        raise DivergedError(
            f"The loss or its gradients were not finite (NaN) several times in a row at step {trainer.step + 1}, so"
            " nothing was exported.",
            # A checkpoint that cannot make a single step would block the run for good.
            trainer.step if trainer.step == self.first_step else None,
        )

    def _measure(self, draws: list[Draw]) -> tuple[float, float]:
        context = self.context
        # A process without a picture still has to take part in the exchange of gradients.
        mine = list(context.processes.share(draws)) or [replace(draws[0], weight=0.0)]
        try:
            loss = self.trainer.accumulate(into_passes(mine, context.setup.micro_batch), self.batches)
            norm = self.trainer.clip()
        except Exception:
            self.saver.rescue()
            raise
        # The step's one wait for the device. Stopping and saving are summed too, so that all processes agree on them.
        flags = torch.tensor([context.channel.stop_requested(), self.saver.is_due()], dtype=torch.float32)
        values = torch.cat([loss[None], norm[None], meter.to_device(flags, context.device)])
        total_loss, total_norm, stop, due = context.processes.sum(values).tolist()
        self.stop, self.save_due = stop > 0, due > 0
        return total_loss, total_norm

    def _try_fp16(self) -> None:
        """Meet an overflow now, and not at the first step that happens to draw its noise level."""
        trainer, photos, mode = self.trainer, self.draws.pools[None], self.context.setup.mode
        if trainer.checked_mode == mode:
            return
        self.context.emit(events.Progress(Stage.CHECKING_PRECISION))
        if not math.isfinite(validation_loss(trainer.model, self.batches, photos)):
            raise Fp16OverflowError
        require_agreement(trainer.model, self.batches, photos[0])
        trainer.checked_mode = mode
        self.context.emit(events.Progress(Stage.TRAINING, trainer.step, self.context.job.steps))

    def _heed_loss_scale(self) -> None:
        """For a model that has no mixed mode to move to."""
        if not self.has_sunk and self._is_scale_low():
            self.has_sunk = True
            self.context.say(
                "The gradients keep overflowing in fp16, and at so low a loss scale small ones are lost. Lower"
                ' learning_rate, or set precision = "fp32".'
            )

    def _is_scale_low(self) -> bool:
        return self.trainer.scaler.is_enabled() and self.trainer.scaler.get_scale() < LEAST_LOSS_SCALE

    def _try_hardest_step(self) -> None:
        """Meet a lack of memory now, and not an hour in. Where all pictures are alike, the first steps show it."""
        photos = [photo for pool in self.draws.pools.values() for photo in pool]
        job, setup = self.context.job, self.context.setup
        captions = sorted((caption for photo in photos for caption in photo.captions), key=len)
        texts = [self.batches.text_of(caption) for caption in (captions[0], captions[-1])]
        if (
            len({photo.bucket for photo in photos}) == 1
            and all(texts[0][name].shape == value.shape for name, value in texts[1].items())
            and len({bool(photo.class_prompt) for photo in self.draws.pools[None]}) == 1
        ):
            return
        largest = max(photos, key=lambda photo: math.prod(photo.bucket))
        draw = Draw(largest, captions[-1], False, 0.0, 0)
        count = math.ceil(job.images_per_step / self.context.processes.size)
        # A full pass alone, then the largest pass that can find gradients already there.
        attempts = [[min(setup.micro_batch, count)]]
        if count > 1:
            attempts.append([1, min(setup.micro_batch, count - 1)])
        for sizes in attempts:
            self.trainer.accumulate([[draw] * size for size in sizes], self.batches, trial=True)
            self.trainer.drop_gradients()
