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
from torch.nn.attention import SDPBackend, sdpa_kernel

from nbtrain.core.files import GIB
from nbtrain.events import Stage
from nbtrain.models.base import Base
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job
from nbtrain.tasks import Channel
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.families import open_family
from nbtrain.worker.patches.attention import sliced_attention
from nbtrain.worker.processes import Processes
from nbtrain.worker.profiling import dummy_inputs
from nbtrain.worker.profiling.operators import OperatorCount
from nbtrain.worker.training.batches import Batch
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.trainer import Trainer

_FP32_ON_CUDA = ("group_norm", "layer_norm", "rms_norm", "upsample_nearest2d")


class FakeJob:
    """A job's modules as fakes. Build them first, and then use them inside `running()`."""

    def __init__(self, job: Job, base: Base, setup: Setup, text_shapes: dict[str, torch.Size] | None = None) -> None:
        # Fake CUDA tensors abort in backward on a CPU build of torch, so these are CPU tensors under CUDA's rules.
        setup = replace(setup, device="cpu", processes=1, shard_optimizer=False, compile=False)
        base = replace(base.with_files_for(setup.quantize), training_adapter=None)  # a trace reads no file
        self.context = Context(job, setup, open_family(base, job), Processes(setup), Channel(lambda event: None))
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.text_shapes = text_shapes or self._text_shapes()

    def part(self, part: str, dtype: torch.dtype) -> Any:
        """Return one frozen part with fake weights."""
        return self.faked(self.empty(part, dtype))

    def model(self) -> TrainingModel:
        """Return the job's `TrainingModel` with fake weights."""
        model: TrainingModel = self.faked(TrainingModel(self.context, self.empty))
        return model

    @contextmanager
    def running(self) -> Iterator[None]:
        """Compute on fake tensors inside a `with` block, with CUDA's autocast rules and the job's attention."""
        with self.mode, cuda_autocast_rules(), ExitStack() as stack:
            if self.context.setup.sliced_attention:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(sliced_attention())
            yield

    def _text_shapes(self) -> dict[str, torch.Size]:
        """Return the shapes of one caption's conditioning, or of one piece of it if captions are padded in pieces."""
        family = self.context.family
        encoders = {part: self.part(part, torch.float32) for part in family.base.spec.text_encoders}
        with self.mode, torch.no_grad():
            text = family.encode_text(encoders, dummy_inputs.tokens(self.context, 1))
            piece = family.base.spec.text_piece
            if piece:
                text = {name: value[:, :piece] for name, value in text.items()}
            return {name: value.shape[1:] for name, value in text.items()}

    def batch(self, count: int, chunks: int = 1) -> Batch:
        """Return a batch of `count` random images. Call this inside `running()`."""
        return dummy_inputs.batch(self.context, count, self.text_shapes, chunks)

    def empty(self, part: str, dtype: torch.dtype) -> Any:
        """Return one part on the meta device, stored as the setup says."""
        return self.context.family.empty(part, dtype, self.context.storage(part), self.context.is_mixed(part))

    def faked(self, module: Any) -> Any:
        """Replace a module's parameters with fake ones, and return the module."""
        with self.mode:
            fakes = {
                weight: nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
                for weight in module.parameters()
            }
        for layer in module.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, fakes[weight])
        return module


def trace_step(job: Job, base: Base, setup: Setup, chunks: int = 1) -> float:
    """Return the peak GiB of tensors in one update on square images, in one process."""
    return trace_update(job, base, setup, chunks)[0] / GIB


def trace_update(job: Job, base: Base, setup: Setup, chunks: int = 1) -> tuple[int, OperatorCount]:
    """Return the peak bytes of one update, and the operators of at most two passes and the optimizer."""
    fake = FakeJob(job, base, setup)
    operators = OperatorCount()
    model = fake.model()
    # A third pass needs the same memory as the second.
    passes = dummy_inputs.pass_sizes(fake.context)[:2]

    def assemble(count: int) -> Batch:
        with operators.ignoring():  # the host's work
            return fake.batch(count, chunks)

    with fake.running(), _without_8_bit_kernels(setup), meter.Meter() as counter:
        trainer = Trainer(meter.counted(model))
        trainer.scaler = torch.amp.GradScaler("cpu", enabled=False)  # it reads values, and works in place
        with operators:
            trainer.accumulate(passes, assemble)
            trainer.clip()
            trainer.update()
    return counter.peak, operators


def trace_stages(job: Job, base: Base, setup: Setup) -> dict[Stage, float]:
    """Return the peak GiB of each stage without gradients, for a LoRA on a model with a large text encoder."""
    fake = FakeJob(job, base, setup)
    from_disk = FakeJob(job, base, replace(setup, text_from_disk=True), fake.text_shapes)
    family = fake.context.family
    side = setup.resolution
    dtype = fake.context.dtype
    vae_dtype = DTYPES[setup.vae_precision]
    denoiser = fake.part(base.spec.denoiser, dtype)
    vae = fake.part("vae", vae_dtype)
    model = fake.model()

    def text_encoders(source: FakeJob) -> nn.ModuleDict:
        text_dtype = DTYPES[setup.text_precision]
        return nn.ModuleDict({part: fake.faked(source.empty(part, text_dtype)) for part in base.spec.text_encoders})

    encoders = text_encoders(fake)
    streamed = text_encoders(from_disk)

    def peak(held: list[nn.Module], work: Callable[[], object]) -> float:
        with fake.running(), torch.no_grad(), meter.Meter() as counter:
            for module in held:
                meter.counted(module)
            work()
        return counter.peak / GIB

    def generate(denoiser: nn.Module, pictures: int, tile: int) -> None:
        rows = 2 * pictures if base.takes_negative_prompt else pictures
        batch = fake.batch(rows)
        family.predict(denoiser, batch.latents.to(dtype), batch.levels, batch.conditioning)
        del batch
        family.decode(meter.counted(family.set_tile(vae, tile)), fake.batch(1).latents)

    def preview() -> None:
        with _without_8_bit_kernels(setup):
            trainer = Trainer(model)
        with trainer.model.predicting():
            generate(model.denoiser, 1, setup.preview_tile)

    def encode_text(parts: nn.ModuleDict) -> None:
        family.encode_text(dict(parts.items()), dummy_inputs.tokens(fake.context, 1))

    def encode_photo() -> None:
        family.encode_images(family.set_tile(vae, setup.encode_tile), torch.empty(1, 3, side, side))

    return {
        Stage.ENCODING_TEXT: peak([encoders], lambda: encode_text(encoders)),
        Stage.CLASS_IMAGES: peak([denoiser], lambda: generate(denoiser, setup.sample_batch, setup.decode_tile)),
        Stage.ENCODING_PHOTOS: peak([vae], encode_photo),
        Stage.PREVIEWS: peak([model], preview),
        Stage.SAMPLING: peak([model, streamed], lambda: encode_text(streamed)),
    }


@contextmanager
def _without_8_bit_kernels(setup: Setup) -> Iterator[None]:
    """Skip bitsandbytes' kernels, which cannot run on fakes. Its state is still allocated, and its step adds none."""
    with ExitStack() as stack:
        if "8bit" in setup.optimizer:
            stack.enter_context(patch("bitsandbytes.functional.create_dynamic_map", lambda signed: torch.empty(256)))
            stack.enter_context(patch("nbtrain.worker.optimizers.eight_bit.AdamW8bit.step", lambda self: None))
        yield


@contextmanager
def cuda_autocast_rules() -> Iterator[None]:
    """Make the CPU's autocast run the operators in fp32 that CUDA's does. They are a third of the activations."""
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
