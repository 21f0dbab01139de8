"""`TrainingModel`: the modules that stay in memory during training, and the loss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbtrain.loras.shapes import shapes_for
from nbtrain.worker.adapters import lora
from nbtrain.worker.adapters.weights import initialise, trainable
from nbtrain.worker.context import Context
from nbtrain.worker.families.values import Noised, Tensors
from nbtrain.worker.training.batches import Batch


class TrainingModel(nn.Module):
    """Its modules stay in eval mode: dropout would draw numbers that a resumed run could not repeat."""

    def __init__(self, context: Context, load: Callable[[str, torch.dtype], nn.Module]) -> None:
        super().__init__()
        job, family, spec = context.job, context.family, context.family.base.spec
        self.context = context
        parts = [spec.denoiser, *spec.text_encoders] if job.train_text_encoder else [spec.denoiser]
        if job.training_method.has_frozen_base:
            self.weight_dtype = context.dtype
            self.parts = nn.ModuleDict({part: load(part, self.weight_dtype) for part in parts})
            lora.attach(self.parts, shapes_for(job, family.base, lora.layers_of(self.parts)))
            context.apply_patches(self.denoiser)
            initialise(self.trainable, job.seed)
        else:
            self.weight_dtype = torch.float32
            self.parts = nn.ModuleDict({part: load(part, self.weight_dtype).requires_grad_(True) for part in parts})
        self.lora = lora.Lora(self.parts, context.dtype)
        blocks = family.blocks(self.denoiser)
        for block in blocks if context.setup.compile else []:
            block.forward = functools.partial(_compiled_for_training, torch.compile(block.forward), block.forward)
        # The earliest blocks' activations are the ones that are held longest.
        for block in blocks[: round(context.setup.gradient_checkpointing * len(blocks))]:
            block.forward = functools.partial(recomputed, block.forward)

    @property
    def denoiser(self) -> nn.Module:
        return self.parts[self.context.family.base.spec.denoiser]

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return trainable(self.parts)

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """The model as it has been trained so far, without gradients."""
        try:
            with torch.no_grad(), self.autocast():
                self.lora.switch_on()
                yield
        finally:
            self.lora.switch_off()

    def autocast(self) -> torch.autocast:
        """For a full fine-tune, whose weights are fp32."""
        dtype = self.context.dtype
        mixed = dtype != self.weight_dtype
        # The cache would hold a second copy of every trained weight, though each is used only once.
        return torch.autocast(self.context.device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)

    def encode_text(self, tokens: Tensors) -> Tensors:
        return self.context.family.encode_text(dict(self.parts.items()), tokens)

    def forward(self, batch: Batch) -> Tensor:
        """The batch's part of the step's loss. The adapters stay on, since checkpointed blocks run again."""
        job, family = self.context.job, self.context.family
        noised = family.add_noise(batch.latents, batch.noise, batch.levels)
        target = self._taught_target(batch, noised)
        self.lora.switch_on()
        errors = (self._predict(batch, noised) - target).square()
        errors = (errors if batch.mask is None else errors * batch.mask).flatten(1).mean(1)
        if job.min_snr_gamma:
            errors = errors * family.min_snr_weights(noised.timesteps, job.min_snr_gamma)
        return (errors * batch.weights).sum()

    def _predict(self, batch: Batch, noised: Noised, rows: Tensor | slice = slice(None)) -> Tensor:
        context, given = self.context, batch.given.rows(rows)
        with self.autocast():
            if context.job.train_text_encoder:
                given = given.with_text(self.encode_text(given.text), context.dtype)
            latents, timesteps = noised.latents[rows].to(context.dtype), noised.timesteps[rows]
            return context.family.predict(self.denoiser, latents, timesteps, given).float()

    @torch.no_grad()
    def _taught_target(self, batch: Batch, noised: Noised) -> Tensor:
        if batch.taught is None:
            return noised.target
        self.lora.switch_off()
        return noised.target.index_copy(0, batch.taught, self._predict(batch, noised, batch.taught))


def _compiled_for_training(compiled: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Previews have other shapes, and are too few to repay compiling again.
    return (compiled if torch.is_grad_enabled() else plain)(*args, **kwargs)


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant kind gives no gradients inside a block whose inputs need none.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
