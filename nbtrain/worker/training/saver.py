"""Save checkpoints during training. A save that fails is reported, and training goes on."""

from __future__ import annotations

import time
from contextlib import suppress

from nbtrain import events
from nbtrain.core.errors import UserError, summary
from nbtrain.events import Stage
from nbtrain.runs import checkpoints, retention
from nbtrain.runs.history import History
from nbtrain.tasks import Train
from nbtrain.worker.training.trainer import Trainer

LAST_SAVE_TIMEOUT_SECONDS = 30 * 60
RETRY_SECONDS = 2.0


class Saver:
    """Write the trainer's state into the run's folder, and prune older checkpoints."""

    def __init__(self, trainer: Trainer, request: Train) -> None:
        self.trainer = trainer
        self.folder = request.folder
        self.record = request.record
        self.context = trainer.context
        self.saved_step = trainer.step
        self.last_try = time.monotonic()

    def is_due(self) -> bool:
        """Return whether `checkpoint_minutes` have passed since the last attempt to save."""
        return time.monotonic() - self.last_try >= 60 * self.context.job.checkpoint_minutes

    def save(
        self, consequence: str | None = "Training goes on, and the next save will try again.", code: str = "save_failed"
    ) -> bool:
        """Save a checkpoint, and return whether that worked.

        After a failure, the user gets a notice with `code` that ends with `consequence`, unless that is None.
        """
        context = self.context
        step = self.trainer.step
        problem = None
        context.emit(events.Progress(Stage.SAVING))
        state = self.trainer.optimizer.state()
        if context.processes.is_main:
            try:
                origin = {"leg": self.record.segment.id, "record": self.record.for_checkpoint()}
                saved = checkpoints.publish(
                    self.folder, step, lambda folder: self.trainer.write(folder, state) | origin, context.notify
                )
                history = History([self.folder], record=self.record)
                retention.prune(history.checkpoints_in(self.folder), history, context.job)
                context.emit(events.Saved(step, str(saved)))
            except OSError as error:
                problem = summary(error)
        for _ in state:  # sharded state is handed over by all processes together, whether or not it was written
            pass
        problem = context.processes.gather([problem])[0]
        self.last_try = time.monotonic()
        if problem is None:
            self.saved_step = step
        elif consequence:
            context.emit(events.Notice(f"Step {step} could not be saved ({problem}). {consequence}", code))
        return problem is None

    def save_or_wait(self) -> None:
        """Save the last checkpoint, and keep retrying if that fails. A stop request does not end the wait."""
        advice = "Free some disk space: the save is tried again for half an hour, or until stop is pressed twice."
        if self.save(advice, code="waiting_to_save"):
            return
        deadline = time.monotonic() + LAST_SAVE_TIMEOUT_SECONDS
        while not any(self.context.processes.gather([time.monotonic() > deadline])):
            time.sleep(RETRY_SECONDS)
            if self.save(None):
                return
        raise UserError(
            f"Step {self.trainer.step} could not be saved. Free some disk space, and run the job again to continue from"
            f" step {self.saved_step}."
        )

    def rescue(self) -> None:
        """Try to save the steps since the last checkpoint, after a failure that left the weights untouched."""
        if self.trainer.step > self.saved_step and self.trainer.is_between_steps and self.context.processes.size == 1:
            self.trainer.drop_gradients()
            with suppress(Exception):  # the device may be beyond use
                self.save(None)
            self.context.emit(events.Progress(Stage.TRAINING, self.trainer.step, self.record.job["steps"]))
