"""Run the product's own training step at full size on fake tensors, which have shapes but no memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from nbtrain.core.files import GIB
from nbtrain.core.job import Job
from nbtrain.models.base import Base
from nbtrain.planning.setup import Setup
from nbtrain.tasks import Channel
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.families import open_family, streaming
from nbtrain.worker.families.family import Tensors
from nbtrain.worker.families.loading import DTYPES, set_tile
from nbtrain.worker.processes import Processes
from nbtrain.worker.profiling.operators import OperatorCount
from nbtrain.worker.training.batches import Batch
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.trainer import Trainer

_FP32_ON_CUDA = ("group_norm", "layer_norm", "rms_norm", "upsample_nearest2d")


class Stage:
    """A job's modules as fakes. Build them first, and then use them inside `running()`."""

    def __init__(self, job: Job, base: Base, setup: Setup) -> None:
        # Fake CUDA tensors abort in backward on a CPU build of torch, so these are CPU tensors under CUDA's rules.
        setup = replace(setup, device="cpu", processes=1, shard_optimizer=False, compile=False)
        self.context = Context(
            job.replace(init_lora=None), setup, open_family(base), Processes(setup), Channel(lambda event: None)
        )
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)

    def part(self, part: str, dtype: torch.dtype) -> Any:
        return self.faked(self.empty(part, dtype))

    def learner(self) -> TrainingModel:
        learner: TrainingModel = self.faked(TrainingModel(self.context, self.empty))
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
        taught = torch.zeros(count // 2, dtype=torch.long) if context.job.prior_teacher and count > 1 else None
        levels, weights, geometry = torch.empty(count), torch.empty(count), torch.empty(count, 6)
        return Batch(torch.empty(shape), torch.empty(shape), levels, weights, geometry, text, taught)

    def empty(self, part: str, dtype: torch.dtype) -> Any:
        return streaming.empty(self.context.family, part, dtype, self.context.storage(part))

    def faked(self, module: Any) -> Any:
        with self.mode:
            fakes = {
                weight: nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
                for weight in module.parameters()
            }
        for layer in module.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, fakes[weight])
        return module


def trace_step(job: Job, base: Base, setup: Setup) -> float:
    """The peak GiB of tensors in one update of square pictures, in one process."""
    return trace_update(job, base, setup)[0] / GIB


def trace_update(job: Job, base: Base, setup: Setup) -> tuple[int, OperatorCount]:
    """The peak bytes, and the operators of at most two passes and the optimizer."""
    stage = Stage(job, base, setup)
    learner, text_shapes = stage.learner(), stage.text_shapes()
    images = job.images_per_batch * job.gradient_accumulation
    # A third pass is like the second.
    passes = [min(setup.micro_batch, images - start) for start in range(0, images, setup.micro_batch)][:2]
    with stage.running(), _without_8_bit_kernels(setup), meter.Meter() as counter:
        trainer = Trainer(meter.counted(learner))
        trainer.scaler = torch.amp.GradScaler("cpu", enabled=False)  # it reads values, and works in place
        with OperatorCount() as operators:
            trainer.accumulate(passes, lambda count: stage.batch(count, text_shapes))
            trainer.clip()
            trainer.update()
    return counter.peak, operators


def trace_stages(job: Job, base: Base, setup: Setup) -> dict[str, float]:
    """The peak GiB in the stages that take no gradients, for a LoRA on a model with large parts."""
    stage, from_disk = Stage(job, base, setup), Stage(job, base, replace(setup, text_from_disk=True))
    family, side, text_shapes = stage.context.family, setup.resolution, stage.text_shapes()
    dtype, vae_dtype = stage.context.dtype, DTYPES[setup.vae_precision]
    denoiser, vae, learner = stage.part(base.spec.denoiser, dtype), stage.part("vae", vae_dtype), stage.learner()
    encoders, streamed = (
        nn.ModuleDict(
            {part: stage.faked(one.empty(part, DTYPES[setup.text_precision])) for part in base.spec.text_encoders}
        )
        for one in (stage, from_disk)
    )

    def peak(held: list[nn.Module], work: Callable[[], object]) -> float:
        with stage.running(), torch.no_grad(), meter.Meter() as counter:
            for module in held:
                meter.counted(module)
            work()
        return counter.peak / GIB

    def generate(model: nn.Module, pictures: int, tile: int) -> None:
        batch = stage.batch(pictures * (1 + base.takes_negative_prompt), text_shapes)
        family.predict(model, batch.latents.to(dtype), batch.levels, batch.text, batch.geometry)
        del batch
        family.decode(meter.counted(set_tile(vae, tile)), stage.batch(1, {}).latents)

    def preview() -> None:
        with _without_8_bit_kernels(setup):
            trainer = Trainer(learner)
        with trainer.learner.predicting():
            generate(learner.denoiser, 1, setup.preview_tile)

    def encode_photo() -> None:
        family.encode_images(set_tile(vae, setup.encode_tile), torch.empty(1, 3, side, side))

    return {
        "encoding text": peak([encoders], lambda: family.encode_text(dict(encoders.items()), stage.tokens(1))),
        "class images": peak([denoiser], lambda: generate(denoiser, setup.sample_batch, setup.decode_tile)),
        "encoding photos": peak([vae], encode_photo),
        "previews": peak([learner], preview),
        "sampling": peak([learner, streamed], lambda: family.encode_text(dict(streamed.items()), stage.tokens(1))),
    }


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
