"""Define `TrainingModel`, which holds the modules that training keeps in memory and computes the loss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbtrain.worker.adapters.embedding import words_in
from nbtrain.worker.adapters.weights import trainable
from nbtrain.worker.context import Context
from nbtrain.worker.families.values import Noised, Tensors
from nbtrain.worker.training.batches import Batch
from nbtrain.worker.training.training_adapter import TrainingAdapter


class TrainingModel(nn.Module):
    """The denoiser and any trained text encoders. Calling it with a batch returns the loss.

    The modules stay in eval mode, because dropout would use random numbers that a resumed run could not repeat.
    """

    def __init__(self, context: Context, load: Callable[[str, torch.dtype], nn.Module]) -> None:
        super().__init__()
        job = context.job
        family = context.family
        spec = context.family.base.spec
        self.context = context
        parts = [spec.denoiser]
        if job.trains_through_text:
            parts += spec.text_encoders
        if job.training_method.has_frozen_base:
            self.weight_dtype = context.dtype
            self.parts = nn.ModuleDict({part: load(part, self.weight_dtype) for part in parts})
            context.adapter.attach(self.parts)
            family.words = words_in(self.parts)
            context.apply_patches(self.denoiser)
            context.adapter.initialise(self.trainable)
        else:
            self.weight_dtype = torch.float32
            self.parts = nn.ModuleDict({part: load(part, self.weight_dtype).requires_grad_(True) for part in parts})
        self.adapters = context.adapter.switch(self.parts, context.dtype)
        self.training_adapter = TrainingAdapter(context, self.parts)
        blocks = family.blocks(self.denoiser)
        if context.setup.compile:
            for block in blocks:
                block.forward = functools.partial(_compiled_for_training, torch.compile(block.forward), block.forward)
        # Checkpoint the first blocks, whose activations are held longest.
        for block in blocks[: round(context.setup.gradient_checkpointing * len(blocks))]:
            block.forward = functools.partial(recomputed, block.forward)

    @property
    def denoiser(self) -> nn.Module:
        """Return the UNet or transformer."""
        return self.parts[self.context.family.base.spec.denoiser]

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the trained parameters, by the names that checkpoints store."""
        return trainable(self.parts)

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Run the model for inference inside a `with` block: with what it has learned, and without gradients."""
        try:
            with torch.no_grad(), self.autocast(), self.training_adapter.taken_out():
                self.adapters.switch_on()
                yield
        finally:
            self.adapters.switch_off()

    def autocast(self) -> torch.autocast:
        """Return the autocast context. It is enabled only for a full fine-tune's fp32 weights in half precision."""
        dtype = self.context.dtype
        mixed = dtype != self.weight_dtype
        # The cache would hold a second copy of every trained weight, though each is used only once.
        return torch.autocast(self.context.device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)

    def encode_text(self, tokens: Tensors) -> Tensors:
        """Encode tokens with the text encoders that are being trained."""
        return self.context.family.encode_text(dict(self.parts.items()), tokens)

    def forward(self, batch: Batch) -> Tensor:
        """Return the batch's share of the step's loss.

        The adapters stay switched on afterwards, because checkpointed blocks run again in the backward pass.
        """
        job = self.context.job
        family = self.context.family
        noised = family.add_noise(batch.latents, batch.noise, batch.levels)
        target = self._target(batch, noised)
        self.adapters.switch_on()
        errors = (self._predict(batch, noised) - target).square()
        errors = (errors if batch.mask is None else errors * batch.mask).flatten(1).mean(1)
        if job.min_snr_gamma:
            errors = errors * family.min_snr_weights(noised.timesteps, job.min_snr_gamma)
        return (errors * batch.weights).sum()

    def _predict(self, batch: Batch, noised: Noised, rows: Tensor | slice = slice(None)) -> Tensor:
        context = self.context
        conditioning = batch.conditioning.rows(rows)
        with self.autocast():
            if context.job.trains_through_text:
                conditioning = conditioning.with_text(self.encode_text(conditioning.text), context.dtype)
            latents = noised.latents[rows].to(context.dtype)
            timesteps = noised.timesteps[rows]
            return context.family.predict(self.denoiser, latents, timesteps, conditioning).float()

    @torch.no_grad()
    def _target(self, batch: Batch, noised: Noised) -> Tensor:
        """Return the regression target, with the frozen base's prediction in `batch.teacher_rows`."""
        if batch.teacher_rows is None:
            return noised.target
        self.adapters.switch_off()
        return noised.target.index_copy(0, batch.teacher_rows, self._predict(batch, noised, batch.teacher_rows))


def _compiled_for_training(compiled: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Previews have other shapes, and are too few to repay compiling again.
    if torch.is_grad_enabled():
        return compiled(*args, **kwargs)
    return plain(*args, **kwargs)


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with gradient checkpointing, so that its activations are recomputed in the backward pass."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant kind gives no gradients inside a block whose inputs need none.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
