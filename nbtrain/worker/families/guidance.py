"""Classifier-free guidance, for any family."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from nbtrain.worker.families.family import Family, Tensors


def guided_prediction(
    family: Family,
    denoiser: nn.Module,
    latents: Tensor,
    timestep: Tensor,
    text: Tensors,
    negative: Tensors,
    scale: float,
) -> Tensor:
    """One pass for both prompts; at a `scale` of 1 the negative one is left out."""
    if scale != 1:
        text = {name: torch.cat([negative[name], value]) for name, value in text.items()}
        latents = torch.cat([latents, latents])
    size = [side * family.base.pixels_per_latent for side in latents.shape[2:]]
    geometry = torch.tensor([[*size, 0.0, 0.0, *size]] * len(latents)).to(latents.device, non_blocking=latents.is_cuda)
    latents = latents.to(text["states"].dtype)
    prediction = family.predict(denoiser, latents, timestep.expand(len(latents)), text, geometry).float()
    if scale == 1:
        return prediction
    away, toward = prediction.chunk(2)
    return away + scale * (toward - away)
