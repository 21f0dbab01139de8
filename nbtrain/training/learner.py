"""`Learner`: the modules that stay in memory during training, and the loss."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbtrain.families.protocol import Tensors
from nbtrain.training import adapters
from nbtrain.training.batches import Batch
from nbtrain.training.context import Context


class Learner(nn.Module):
    """Its modules stay in eval mode: dropout would draw numbers that a resumed run could not repeat."""

    def __init__(self, context: Context, load: Callable[[str, torch.dtype], nn.Module]) -> None:
        super().__init__()
        job, family, spec = context.job, context.family, context.family.base.spec
        self.context = context
        parts = [spec.denoiser, *spec.text_encoders * job.train_text_encoder]
        self.parts = nn.ModuleDict(
            {part: load(part, context.dtype if job.method == "lora" else torch.float32) for part in parts}
        )
        for part, module in self.parts.items():
            if job.method == "lora":
                adapters.attach(module, family.adapter_targets(part, module, job.targets), job)
            else:
                module.requires_grad_(True)
        if job.method == "lora":
            adapters.initialise(self.trainable, family, job)
        blocks = family.blocks(self.denoiser)
        # The earliest blocks' activations are the ones that are held longest.
        for block in blocks[: round(context.setup.gradient_checkpointing * len(blocks))]:
            block.forward = functools.partial(_recomputed, block.forward)

    @property
    def denoiser(self) -> nn.Module:
        return self.parts[self.context.family.base.spec.denoiser]

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return adapters.trainable(self.parts)

    def autocast(self) -> torch.autocast:
        dtype = self.context.dtype
        mixed = dtype != torch.float32
        # The cache would hold a second copy of every trained weight, though each is used only once.
        return torch.autocast(self.context.device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)

    def encode_text(self, tokens: Tensors) -> Tensors:
        return self.context.family.encode_text(dict(self.parts.items()), tokens)

    def forward(self, batch: Batch) -> Tensor:
        """The batch's part of the step's loss."""
        job, family = self.context.job, self.context.family
        noised = family.add_noise(batch.latents, batch.noise, batch.levels)
        with self.autocast():
            text = self.encode_text(batch.text) if job.train_text_encoder else batch.text
            prediction = family.predict(self.denoiser, noised.latents, noised.timesteps, text, batch.geometry)
        errors = (prediction.float() - noised.target).square().flatten(1).mean(1)
        if job.min_snr_gamma:
            errors = errors * family.min_snr_weights(noised.timesteps, job.min_snr_gamma)
        return (errors * batch.weights).sum()


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant kind gives no gradients inside a block whose inputs need none.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
