"""Implement FLUX.1, which reads T5's hidden states and CLIP's pooled output, and takes guidance as an input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from torch import Tensor, nn
from transformers import CLIPTextModel, T5EncoderModel

from nbtrain.worker.families.flow import FlowTransformer, from_patches, patch_places, to_patches
from nbtrain.worker.families.values import Conditioning, SamplingSettings, Start, Tensors


class Flux1(FlowTransformer):
    """The FLUX.1 family."""

    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": FluxTransformer2DModel,
        "vae": AutoencoderKL,
        "text_encoder": CLIPTextModel,
        "text_encoder_2": T5EncoderModel,
    }

    def without_unused_layers(self, part: str, module: Any) -> Any:
        """Drop T5's second name for its embedding, so that the weight is loaded only once."""
        if part == "text_encoder_2":
            module.shared = None
        return module

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Return T5's hidden states and CLIP's pooled output."""
        return {
            "states": encoders["text_encoder_2"](tokens["text_encoder_2"]).last_hidden_state,
            "pooled": encoders["text_encoder"](tokens["text_encoder"]).pooler_output,
        }

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Predict the unguided velocity, so that training leaves the distilled guidance alone."""
        return self._velocity(denoiser, latents, timesteps, conditioning.text, guidance=1.0)

    def sample(
        self, denoiser: nn.Module, start: Start, conditioning: Conditioning, sampler: SamplingSettings
    ) -> Tensor:
        """Sample with Euler steps. The model takes the guidance scale itself, so each step is one pass."""

        def velocity(step: int, latents: Tensor, timestep: Tensor, following: Tensor) -> Tensor:
            latents = latents.to(conditioning.dtype)
            return self._velocity(
                denoiser, latents, timestep.expand(len(latents)), conditioning.text, sampler.guidance
            ).float()

        return self.integrate(start, sampler, self.shift(start.noise), velocity)

    def _velocity(self, denoiser: Any, latents: Tensor, timesteps: Tensor, text: Tensors, guidance: float) -> Tensor:
        tokens = denoiser(
            hidden_states=to_patches(latents),
            encoder_hidden_states=text["states"],
            pooled_projections=text["pooled"],
            timestep=timesteps,
            guidance=torch.full_like(timesteps, guidance) if denoiser.config.guidance_embeds else None,
            img_ids=patch_places(latents, 3),
            txt_ids=torch.zeros(text["states"].shape[1], 3, device=latents.device),
        ).sample
        return from_patches(tokens, latents)
