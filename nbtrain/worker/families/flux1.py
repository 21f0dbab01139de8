"""FLUX.1: a flow transformer that reads T5's states and CLIP's summary, and takes its guidance scale as an input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from torch import Tensor, nn
from transformers import CLIPTextModel, T5EncoderModel

from nbtrain.worker.families.flow import FlowTransformer, from_patches, patch_places, to_patches
from nbtrain.worker.families.values import Conditioning, Sampler, Tensors


class Flux1(FlowTransformer):
    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": FluxTransformer2DModel,
        "vae": AutoencoderKL,
        "text_encoder": CLIPTextModel,
        "text_encoder_2": T5EncoderModel,
    }

    def trimmed(self, part: str, module: Any) -> Any:
        if part == "text_encoder_2":
            module.shared = None  # a second name for the encoder's embedding
        return module

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        return {
            "states": encoders["text_encoder_2"](tokens["text_encoder_2"]).last_hidden_state,
            "pooled": encoders["text_encoder"](tokens["text_encoder"]).pooler_output,
        }

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        # The loss asks for the unguided velocity, so training says 1, and the distilled guidance is left alone.
        return self._velocity(denoiser, latents, timesteps, given.text, guidance=1.0)

    def sample(self, denoiser: nn.Module, noise: Tensor, given: Conditioning, sampler: Sampler) -> Tensor:
        def velocity(step: int, latents: Tensor, timestep: Tensor) -> Tensor:
            latents = latents.to(given.dtype)
            return self._velocity(
                denoiser, latents, timestep.expand(len(latents)), given.text, sampler.guidance
            ).float()

        return self.integrate(noise, sampler, self.shift(noise), velocity)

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
