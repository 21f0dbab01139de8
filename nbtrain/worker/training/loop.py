"""Run the training loop, with its recovery from overflows, its checkpoints and its previews."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from nbtrain import events
from nbtrain.core.errors import DivergedError, Fp16OverflowError
from nbtrain.events import Stage
from nbtrain.tasks import Stopped
from nbtrain.worker import meter
from nbtrain.worker.training.agreement import MIN_LOSS_SCALE, require_agreement
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.draws import Draw, Draws, into_passes
from nbtrain.worker.training.int8_trial import settle_int8
from nbtrain.worker.training.length import Length
from nbtrain.worker.training.previews import Previews
from nbtrain.worker.training.saver import Saver
from nbtrain.worker.training.schedule import rate_factor
from nbtrain.worker.training.trainer import Trainer
from nbtrain.worker.training.validation import validation_loss

MAX_BAD_LOSSES = 5
MAX_OVERFLOWS = 24
UNSTABLE_LOSS = 5.0  # predicting nothing at all scores 1 to 2


class Loop:
    """Train from the trainer's current step to the job's last."""

    def __init__(
        self, trainer: Trainer, draws: Draws, batches: Batches, saver: Saver, previews: Previews, length: Length
    ) -> None:
        self.trainer = trainer
        self.length = length
        self.draws = draws
        self.batches = batches
        self.saver = saver
        self.previews = previews
        self.context = trainer.context
        self.first_step = trainer.step
        self.stop = False
        self.save_due = False
        self.has_warned_of_scale = False

    def run(self, round_end: float = math.inf) -> None:
        """Run the remaining steps, or those that draw before number `round_end`, and save a checkpoint.

        Raises `Stopped` if the user stops them.
        """
        trainer = self.trainer
        length = self.length
        if self.context.may_overflow:
            self._try_fp16()
        trainer.in_int8 = settle_int8(trainer.model, self.batches, self.draws.pools[None][0], trainer.in_int8)
        self.context.emit(events.Progress(Stage.TRAINING, trainer.step, length.steps))
        self._try_hardest_step()
        is_round_over = False
        while trainer.step < length.steps and not self.stop and not is_round_over:
            with length.timing("step"):
                self._step()
            is_round_over = trainer.step + trainer.skipped_steps >= round_end
            ends_timing = not self.stop and length.has_timed_enough_steps()
            self._save_if_due(is_round_over, ends_timing)
            self._preview_if_due(ends_timing)
            if ends_timing:
                length.fix(trainer.step)
        if self.stop and trainer.step < length.steps:
            raise Stopped

    def _step(self) -> None:
        trainer = self.trainer
        context = self.context
        steps = self.length.steps
        began = time.perf_counter()
        trainer.rate_factor = rate_factor(context.job, trainer.step, steps)
        loss = self._find_gradients()
        trainer.update()
        seconds = time.perf_counter() - began
        rate = context.job.learning_rate * trainer.rate_factor
        context.emit(events.Step(trainer.step, steps, loss, rate, seconds, meter.peak_gib(context.device)))

    def _save_if_due(self, is_round_over: bool, ends_timing: bool) -> None:
        step = self.trainer.step
        every = self.context.job.checkpoint_every
        if step == self.length.steps or is_round_over or self.stop:
            save: Callable[[], object] = self.saver.save_or_wait
        # The timed steps are saved, since they could not be repeated under the length that they lead to.
        elif ends_timing or self.save_due or (every and step % every == 0):
            save = self.saver.save
        else:
            return
        with self.length.timing("save"):
            save()

    def _preview_if_due(self, ends_timing: bool) -> None:
        step = self.trainer.step
        every = self.context.job.preview_every
        if not every or self.stop:
            return
        has_to_be_timed = ends_timing and not self.length.has_timed("preview")
        if step == self.length.steps or step % every == 0 or has_to_be_timed:
            with self.length.timing("preview"):
                self.previews.show(step)

    def _find_gradients(self) -> float:
        """Run passes until the gradients are finite, and return the loss. Failed tries do not count as steps."""
        trainer = self.trainer
        bad_losses = 0
        for _ in range(MAX_OVERFLOWS):
            loss, norm = self._measure(self.draws.step(trainer.step + trainer.skipped_steps))
            trainer.scaler.update()
            if math.isfinite(loss) and math.isfinite(norm):
                if loss < UNSTABLE_LOSS * (1 + self.context.job.prior_weight):
                    trainer.last_stable_step = trainer.step
                return loss
            trainer.drop_gradients()
            # After an overflow, the same draws are tried at a lower loss scale. After a bad loss, they are skipped.
            tries_again = math.isfinite(loss) and trainer.scaler.is_enabled()
            if self.context.may_overflow and (not tries_again or self._is_scale_low()):
                break
            if tries_again:
                self._warn_if_scale_is_low()
            else:
                trainer.skipped_steps += 1
                bad_losses += 1
                if bad_losses == MAX_BAD_LOSSES:
                    break
        if self.context.may_overflow:
            self.saver.rescue()
            raise Fp16OverflowError
        # A checkpoint that cannot make a single step would block the run for good, so it is reported.
        unusable_step = None
        if trainer.step == self.first_step:
            unusable_step = trainer.step
        raise DivergedError(
            f"The loss or its gradients were not finite (NaN) several times in a row at step {trainer.step + 1}, so"
            " nothing was exported.",
            unusable_step,
        )

    def _measure(self, draws: list[Draw]) -> tuple[float, float]:
        """Compute one step's gradients, and return the loss and the gradient norm, summed over all processes."""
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
        self.stop = stop > 0
        self.save_due = due > 0
        return total_loss, total_norm

    def _try_fp16(self) -> None:
        """Check fp16 before training, so that an overflow shows up at once and not at some later noise level."""
        trainer = self.trainer
        photos = self.draws.pools[None]
        mode = self.context.setup.mode
        if trainer.checked_mode == mode:
            return
        self.context.emit(events.Progress(Stage.CHECKING_PRECISION))
        if not math.isfinite(validation_loss(trainer.model, self.batches, photos)):
            raise Fp16OverflowError
        require_agreement(trainer.model, self.batches, photos[0])
        trainer.checked_mode = mode

    def _warn_if_scale_is_low(self) -> None:
        """Warn once if the loss scale has fallen too low. This is for models that have no mixed mode to switch to."""
        if not self.has_warned_of_scale and self._is_scale_low():
            self.has_warned_of_scale = True
            self.context.notify(
                "The gradients keep overflowing in fp16, and at so low a loss scale small ones are lost. Lower"
                ' learning_rate, or set precision = "fp32".',
                code="low_loss_scale",
            )

    def _is_scale_low(self) -> bool:
        return self.trainer.scaler.is_enabled() and self.trainer.scaler.get_scale() < MIN_LOSS_SCALE

    def _try_hardest_step(self) -> None:
        """Run the step that needs the most memory without learning from it, so that a job that does not fit fails
        early.
        """
        photos = [photo for pool in self.draws.pools.values() for photo in pool]
        job = self.context.job
        setup = self.context.setup
        shortest, longest = self.draws.extreme_draws(self.context.family.base.encoder_sees_sources)
        texts = [
            self.batches.text_of(self.context.encoder_input(one.caption, one.photo)) for one in (shortest, longest)
        ]
        same_size = len({photo.shapes for photo in photos}) == 1
        same_text_shape = all(texts[0][name].shape == value.shape for name, value in texts[1].items())
        same_prior = len({bool(photo.class_prompt) for photo in self.draws.pools[None]}) == 1
        if same_size and same_text_shape and same_prior:
            return  # all steps are alike, so the first one is the test
        count = math.ceil(job.images_per_step / self.context.processes.size)
        # A full pass alone, then the largest pass that can find gradients already there.
        attempts = [[min(setup.micro_batch, count)]]
        if count > 1:
            attempts.append([1, min(setup.micro_batch, count - 1)])
        for sizes in attempts:
            self.trainer.accumulate([[longest] * size for size in sizes], self.batches, trial=True)
            self.trainer.drop_gradients()
