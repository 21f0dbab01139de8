"""`Trainer`: one optimizer update, and the state that updates change."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.worker.tensorfiles import TensorFiles, write_shards
from nbtrain.worker.training.batches import Batch
from nbtrain.worker.training.ema import Average
from nbtrain.worker.training.in_backward import UpdatesInBackward
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.optimizer import Optimizer
from nbtrain.worker.training.schedule import rate_factor

Pass = TypeVar("Pass")


class Trainer:
    def __init__(self, model: TrainingModel) -> None:
        self.model, self.context = model, model.context
        job, setup = self.context.job, self.context.setup
        self.weights = model.trainable
        self.optimizer = Optimizer(self.weights, self.context)
        self.average = Average(self.weights, job.ema_decay, setup.offload_ema) if job.ema else None
        self.scaler = torch.amp.GradScaler(self.context.device.type, enabled=setup.mode == "fp16")
        self.in_backward = None
        if setup.updates_in_backward:
            self.in_backward = UpdatesInBackward(self.optimizer.chunks[0].optimizer, job.max_grad_norm)
        self.step = 0
        self.passed_over = 0
        """Steps' worth of data that were dropped for a loss that was not finite."""
        self.calm_step = 0
        """The last one whose weights gave an ordinary loss."""
        self.checked_mode: str | None = None
        """The one that has been found to agree with fp32."""
        self.wrapped: nn.Module = model
        if self.context.processes.size > 1:
            self.wrapped = DistributedDataParallel(
                model,
                broadcast_buffers=False,
                init_sync=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=job.train_text_encoder,
            )

    def accumulate(self, passes: Sequence[Pass], assemble: Callable[[Pass], Batch], trial: bool = False) -> Tensor:
        """Add up the gradients of this process's passes, and return its part of the loss. A `trial` learns nothing."""
        # Each pass's update has the full size, and unrelated ones add up as the root of their number.
        rate = None if trial else rate_factor(self.context.job, self.step) / math.sqrt(len(passes))
        with self.in_backward.updating(rate, self.scaler) if self.in_backward else nullcontext():
            return self._run(passes, assemble)

    def _run(self, passes: Sequence[Pass], assemble: Callable[[Pass], Batch]) -> Tensor:
        total = torch.zeros((), device=self.context.device)
        for number, one in enumerate(passes, 1):
            postpone = number < len(passes) and isinstance(self.wrapped, DistributedDataParallel)
            with self.wrapped.no_sync() if postpone else nullcontext():  # type: ignore[operator]
                loss = self.wrapped(assemble(one))
                # Processes' gradients are averaged, while their parts of the loss add up.
                self.scaler.scale(loss * self.context.processes.size).backward()
            total += loss.detach()
            self.model.lora.switch_off()
        return total

    def clip(self) -> Tensor:
        """Undo the loss scale and clip the gradients. Returns their norm, which is not finite after an overflow."""
        if self.in_backward:
            return self.in_backward.norm(self.scaler)
        for chunk in self.optimizer.chunks:
            self.scaler.unscale_(chunk.optimizer)
        return nn.utils.clip_grad_norm_(self.weights.values(), self.context.job.max_grad_norm)

    def update(self) -> None:
        self.optimizer.step(rate_factor(self.context.job, self.step))
        self.drop_gradients()
        self.step += 1
        if self.in_backward:
            self.in_backward.has_begun = False
        if self.average:
            self.average.update(self.step)

    @property
    def is_between_steps(self) -> bool:
        return not (self.in_backward and self.in_backward.has_begun)

    def drop_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def write(self, folder: Path, optimizer_state: Iterable[tuple[str, Tensor]]) -> dict[str, object]:
        """Write the tensors into `folder`, and return the rest of the state."""
        write_shards(self.weights.items(), folder, "weights")
        write_shards(self.average.items() if self.average else [], folder, "ema")
        write_shards(optimizer_state, folder, "optimizer")
        return {
            "passed_over": self.passed_over,
            "calm_step": self.calm_step,
            "checked_mode": self.checked_mode,
            "optimizer": self.optimizer.numbers(),
            "scaler": self.scaler.state_dict(),
        }

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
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
        self.step, self.passed_over = checkpoint.step, state["passed_over"]
        self.calm_step = state.get("calm_step", self.step)
        self.checked_mode = state.get("checked_mode")
