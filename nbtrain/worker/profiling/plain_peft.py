"""Run a UNet LoRA's step as peft's users write it, as a baseline to measure nbtrain's step against."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import mse_loss

from nbtrain.worker.context import Context
from nbtrain.worker.training.batches import Batch


def with_peft_adapters(unet: Any, rank: int) -> Any:
    """Add peft's LoRA to the UNet's attention layers, with fp32 weights, and return the UNet."""
    from peft import LoraConfig

    unet.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    for weight in unet.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return unet


class PlainPeft:
    """The usual training step with peft: autocast, a gradient scaler and fused AdamW."""

    def __init__(self, context: Context, unet: Any) -> None:
        self.context = context
        self.unet = unet
        self.weights = [weight for weight in unet.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, lr=context.job.learning_rate, fused=True)
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=context.dtype == torch.float16)

    def step(self, passes: Sequence[int], assemble: Callable[[int], Batch]) -> None:
        """Make one optimizer update from passes of these sizes."""
        family = self.context.family
        dtype = self.context.dtype
        self.optimizer.zero_grad()
        for batch in map(assemble, passes):
            noised = family.add_noise(batch.latents, batch.noise, batch.levels)
            with torch.autocast(self.context.device.type, dtype, enabled=dtype != torch.float32):
                prediction = family.predict(self.unet, noised.latents, noised.timesteps, batch.conditioning)
            self.scaler.scale(mse_loss(prediction.float(), noised.target)).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=self.context.device.type != "mps")
        self.scaler.step(self.optimizer)
        self.scaler.update()
