"""Define `Trainer`, which makes optimizer updates and owns all the state that a checkpoint stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.worker.tensorfiles import TensorFiles, write_shards
from nbtrain.worker.training.batches import Batch
from nbtrain.worker.training.ema import Ema
from nbtrain.worker.training.in_backward import UpdatesInBackward
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.optimizer import Optimizer

Pass = TypeVar("Pass")


class Trainer:
    """A model with its optimizer, its loss scaler and its EMA. One step is `accumulate`, `clip` and `update`."""

    def __init__(self, model: TrainingModel) -> None:
        self.model = model
        self.context = model.context
        job = self.context.job
        setup = self.context.setup
        self.weights = model.trainable
        self.optimizer = Optimizer(self.weights, self.context)
        self.average = None
        if job.ema:
            self.average = Ema(self.weights, job.ema_decay, setup.offload_ema)
        self.scaler = torch.amp.GradScaler(self.context.device.type, enabled=setup.mode == "fp16")
        self.in_backward = None
        if setup.updates_in_backward:
            self.in_backward = UpdatesInBackward(self.optimizer.chunks[0].optimizer, job.max_grad_norm)
        self.step = 0
        self.rate_factor = 1.0
        """The share of the full learning rate for the next update."""
        self.skipped_steps = 0
        """How many steps' worth of data were skipped because their loss was not finite."""
        self.last_stable_step = 0
        """The last step whose weights gave an ordinary loss."""
        self.checked_mode: str | None = None
        """The precision mode whose gradient has been found to agree with fp32's."""
        self.in_int8: bool | None = None
        """Whether the frozen base multiplies in int8. None until that has been tried."""
        self.wrapped: nn.Module = model
        if self.context.processes.size > 1:
            self.wrapped = DistributedDataParallel(
                model,
                broadcast_buffers=False,
                init_sync=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=job.trains_through_text,
            )

    def accumulate(self, passes: Sequence[Pass], assemble: Callable[[Pass], Batch], trial: bool = False) -> Tensor:
        """Add up the gradients of this process's passes, and return its share of the loss.

        In a `trial`, an optimizer that updates during the backward pass leaves the weights alone.
        """
        if not self.in_backward:
            return self._run(passes, assemble)
        rate = None
        if not trial:
            # Each pass makes a full-size update, and n unrelated updates add up to the square root of n.
            rate = self.rate_factor / math.sqrt(len(passes))
        with self.in_backward.updating(rate, self.scaler):
            return self._run(passes, assemble)

    def _run(self, passes: Sequence[Pass], assemble: Callable[[Pass], Batch]) -> Tensor:
        total = torch.zeros((), device=self.context.device)
        for number, one in enumerate(passes, 1):
            with ExitStack() as stack:
                if number < len(passes) and isinstance(self.wrapped, DistributedDataParallel):
                    stack.enter_context(self.wrapped.no_sync())  # gradients are exchanged after the last pass
                loss = self.wrapped(assemble(one))
                # Processes' gradients are averaged, while their parts of the loss add up.
                self.scaler.scale(loss * self.context.processes.size).backward()
            total += loss.detach()
            self.model.adapters.switch_off()
        return total

    def clip(self) -> Tensor:
        """Undo the loss scale, clip the gradients and return their norm, which is not finite after an overflow."""
        if self.in_backward:
            return self.in_backward.norm(self.scaler)
        for chunk in self.optimizer.chunks:
            self.scaler.unscale_(chunk.optimizer)
        return nn.utils.clip_grad_norm_(self.weights.values(), self.context.job.max_grad_norm)

    def update(self) -> None:
        """Apply the gradients, count the step and update the EMA."""
        self.optimizer.step(self.rate_factor)
        self.drop_gradients()
        self.step += 1
        if self.in_backward:
            self.in_backward.is_mid_step = False
        if self.average:
            self.average.update(self.step)

    @property
    def is_between_steps(self) -> bool:
        """Return whether all weights belong to the same step, so that they can be saved."""
        return not (self.in_backward and self.in_backward.is_mid_step)

    def drop_gradients(self) -> None:
        """Free the gradients of all trained weights."""
        for weight in self.weights.values():
            weight.grad = None

    def write(self, folder: Path, optimizer_state: Iterable[tuple[str, Tensor]]) -> dict[str, object]:
        """Write the tensors into `folder`, and return the rest of the state."""
        write_shards(self.weights.items(), folder, "weights")
        if self.average:
            write_shards(self.average.items(), folder, "ema")
        write_shards(optimizer_state, folder, "optimizer")
        return {
            "passed_over": self.skipped_steps,
            "calm_step": self.last_stable_step,
            "checked_mode": self.checked_mode,
            "in_int8": self.in_int8,
            "optimizer": self.optimizer.scalar_state(),
            "scaler": self.scaler.state_dict(),
        }

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the weights and the training state from a checkpoint."""
        state = checkpoint.state
        stored = TensorFiles(checkpoint.files("weights"))
        for name, weight in self.weights.items():
            weight.copy_(stored[name])
        if self.average:
            self.average.load(TensorFiles(checkpoint.files("ema")))
        if checkpoint.is_exact:
            self.optimizer.load(TensorFiles(checkpoint.files("optimizer")), state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.step = checkpoint.step
        self.skipped_steps = state["passed_over"]
        self.last_stable_step = state.get("calm_step", self.step)
        self.checked_mode = state.get("checked_mode")
        self.in_int8 = state.get("in_int8", False)
