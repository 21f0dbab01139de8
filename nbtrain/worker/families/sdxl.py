"""Implement Stable Diffusion XL, which adds a second text encoder and conditioning on size and crop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import CLIPTextModelWithProjection

from nbtrain.worker.families import chunks
from nbtrain.worker.families.sd import StableDiffusion
from nbtrain.worker.families.values import Conditioning, Tensors


class StableDiffusionXL(StableDiffusion):
    """The SDXL family."""

    classes: ClassVar[Mapping[str, Any]] = {**StableDiffusion.classes, "text_encoder_2": CLIPTextModelWithProjection}

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Return both encoders' hidden states side by side, and the second one's pooled output."""
        first, second = (
            encoders[part](tokens[part].view(-1, self.chunk_length), output_hidden_states=True)
            for part in self.base.spec.text_encoders
        )
        layer = -max(2, self.text_rules.clip_skip or 2)
        of_first = chunks.emphasised(first.hidden_states[layer], tokens, "text_encoder")
        of_second = chunks.emphasised(second.hidden_states[layer], tokens, "text_encoder_2")
        states = torch.cat([of_first, of_second], dim=-1)
        of_first_chunk = second.text_embeds.unflatten(0, (len(tokens["text_encoder_2"]), -1))[:, 0]
        return {"states": chunks.side_by_side(states, tokens), "pooled": of_first_chunk}

    def unconditional(self, empty: Tensors) -> Tensors:
        """Return zeros in place of the empty caption's conditioning, unless the pipeline's config says otherwise."""
        if self.base.configs.get("pipeline", {}).get("force_zeros_for_empty_prompt", True):
            return {name: torch.zeros_like(value) for name, value in empty.items()}
        return empty

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Run the UNet with the pooled text and the size and crop conditioning."""
        added = {"text_embeds": conditioning.text["pooled"], "time_ids": conditioning.geometry}
        prediction: Tensor = denoiser(latents, timesteps, conditioning.text["states"], added_cond_kwargs=added).sample
        return prediction
