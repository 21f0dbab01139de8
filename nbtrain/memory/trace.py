"""Run the product's own training step at full size on fake tensors, which have shapes but no memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from nbtrain.families import open_family
from nbtrain.families.protocol import Tensors
from nbtrain.files import GIB
from nbtrain.job import Job
from nbtrain.launch.tasks import Line
from nbtrain.memory import meter
from nbtrain.memory.setup import Setup
from nbtrain.models.base import Base
from nbtrain.training.batches import Batch
from nbtrain.training.context import Context
from nbtrain.training.learner import Learner
from nbtrain.training.team import Team
from nbtrain.training.trainer import Trainer

_FP32_ON_CUDA = ("group_norm", "layer_norm", "rms_norm", "upsample_nearest2d")


class Stage:
    """A job's modules as fakes. Build them first, and then use them inside `running()`."""

    def __init__(self, job: Job, base: Base, setup: Setup) -> None:
        # Fake CUDA tensors abort in backward on a CPU build of torch, so these are CPU tensors under CUDA's rules.
        setup = replace(setup, device="cpu", processes=1, shard_optimizer=False)
        self.context = Context(
            job.replace(init_lora=None), setup, open_family(base), Team(setup), Line(lambda event: None)
        )
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)

    def part(self, part: str, dtype: torch.dtype) -> Any:
        return self._faked(self._empty(part, dtype))

    def learner(self) -> Learner:
        learner: Learner = self._faked(Learner(self.context, self._empty))
        return learner

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.mode, _cuda_autocast_rules():
            yield

    def tokens(self, count: int) -> Tensors:
        base = self.context.family.base
        return {part: torch.zeros(count, base.token_length(part), dtype=torch.long) for part in base.spec.text_encoders}

    def text_shapes(self) -> dict[str, torch.Size]:
        """The shapes of one caption's conditioning."""
        family = self.context.family
        encoders = {part: self.part(part, torch.float32) for part in family.base.spec.text_encoders}
        with self.mode, torch.no_grad():
            return {name: value.shape[1:] for name, value in family.encode_text(encoders, self.tokens(1)).items()}

    def batch(self, count: int, text_shapes: dict[str, torch.Size]) -> Batch:
        context = self.context
        shape = (count, *context.family.base.latent_shape(context.setup.resolution, context.setup.resolution))
        cached = {name: torch.empty(count, *size, dtype=context.dtype) for name, size in text_shapes.items()}
        text = self.tokens(count) if context.job.train_text_encoder else cached
        return Batch(
            torch.empty(shape), torch.empty(shape), torch.empty(count), torch.empty(count), torch.empty(count, 6), text
        )

    def _empty(self, part: str, dtype: torch.dtype) -> Any:
        with init_empty_weights():
            return nn.Module.to(self.context.family.build(part), dtype).requires_grad_(False)

    def _faked(self, module: Any) -> Any:
        with self.mode:
            for layer in module.modules():
                for name, weight in list(layer.named_parameters(recurse=False)):
                    setattr(
                        layer, name, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
                    )
        return module


def trace_step(job: Job, base: Base, setup: Setup) -> float:
    """The peak GiB of tensors in one update of square pictures, in one process."""
    stage = Stage(job, base, setup)
    learner, text_shapes = stage.learner(), stage.text_shapes()
    images = job.images_per_batch * job.gradient_accumulation
    # A third pass is like the second.
    passes = [min(setup.micro_batch, images - start) for start in range(0, images, setup.micro_batch)][:2]
    with stage.running(), _without_8_bit_kernels(setup), meter.Meter() as counter:
        trainer = Trainer(meter.counted(learner))
        trainer.scaler = torch.amp.GradScaler("cpu", enabled=False)  # it reads values, and works in place
        trainer.accumulate(passes, lambda count: stage.batch(count, text_shapes))
        trainer.clip()
        trainer.update()
    return counter.peak / GIB


@contextmanager
def _without_8_bit_kernels(setup: Setup) -> Iterator[None]:
    """bitsandbytes cannot compute on fakes. It still allocates its state, and on a GPU its step adds nothing."""
    with ExitStack() as stack:
        if "8bit" in setup.optimizer:
            stack.enter_context(patch("bitsandbytes.functional.create_dynamic_map", lambda signed: torch.empty(256)))
            stack.enter_context(patch("bitsandbytes.optim.optimizer.Optimizer8bit.step", lambda self: None))
        yield


@contextmanager
def _cuda_autocast_rules() -> Iterator[None]:
    """CUDA's autocast runs these operators in fp32 and the CPU's does not, which is a third of the activations."""
    library = torch.library.Library("aten", "IMPL")

    def in_fp32(operator: Any) -> Any:
        def run(*args: Any) -> Any:
            with torch.autocast("cpu", enabled=False):
                return operator(*(value.float() if isinstance(value, Tensor) else value for value in args))

        return run

    for name in _FP32_ON_CUDA:
        library.impl(name, in_fp32(getattr(torch.ops.aten, name).default), "AutocastCPU")
    try:
        yield
    finally:
        library._destroy()
