"""FLUX.2 klein: a flow transformer that reads three of Qwen3's layers, on latents that are normalised by patch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKLFlux2, Flux2Transformer2DModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3Model

from nbtrain.worker.families import qwen
from nbtrain.worker.families.flow import (
    FlowTransformer,
    along_line,
    from_patches,
    patch_count,
    patch_places,
    to_patches,
)
from nbtrain.worker.families.values import Conditioning, Sampler, Tensors

READ_LAYERS = (9, 18, 27)
_SOURCE_FRAME = 10
# The model's makers fitted its sampling shift as lines in the number of patches: slope and offset, by step count.
_SHIFT_LINES = {10: (8.73809524e-05, 1.89833333), 200: (0.00016927, 0.45666666)}
_MOST_PATCHES_THAT_HEED_STEPS = 4300


class Klein(FlowTransformer):
    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": Flux2Transformer2DModel,
        "vae": AutoencoderKLFlux2,
        "text_encoder": Qwen3Model,
    }

    def trimmed(self, part: str, module: Any) -> Any:
        return qwen.up_to_layer(self, module, READ_LAYERS[-1]) if part == "text_encoder" else module

    def tokenize(self, captions: list[str]) -> Tensors:
        tokenizer, length = self.tokenizers["text_encoder"], self.base.token_length("text_encoder")
        texts = qwen.as_chats(self, captions, thinking=False)
        tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return {"text_encoder": tokens.input_ids, "mask": tokens.attention_mask}

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        states = encoders["text_encoder"](
            tokens["text_encoder"], attention_mask=tokens.get("mask"), output_hidden_states=True, use_cache=False
        ).hidden_states
        return {"states": torch.cat([states[layer] for layer in READ_LAYERS], dim=-1)}

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        centre, spread = _statistics(vae, posterior.mean)
        return (posterior.mean.float() - centre) / spread, posterior.std.float() / spread

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        centre, spread = _statistics(vae, latents)
        return vae.decode((latents * spread + centre).to(vae.dtype)).sample

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        words = torch.arange(given.text["states"].shape[1], device=latents.device, dtype=torch.float32)
        patches, places = to_patches(latents), patch_places(latents, 4)
        if given.source is not None:  # its tokens follow the picture's, as a later frame
            source_places = functional.pad(patch_places(given.source, 4)[:, 1:], (1, 0), value=_SOURCE_FRAME)
            patches = torch.cat([patches, to_patches(given.source.to(latents.dtype))], 1)
            places = torch.cat([places, source_places])
        tokens = denoiser(
            hidden_states=patches,
            encoder_hidden_states=given.text["states"],
            timestep=timesteps,
            img_ids=places,
            txt_ids=functional.pad(words[:, None], (3, 0)),
        ).sample
        return from_patches(tokens[:, : patch_count(latents)], latents)

    def sample(self, denoiser: nn.Module, noise: Tensor, given: Conditioning, sampler: Sampler) -> Tensor:
        # The stock pipeline draws its noise by patch, and a seed is to give the same picture in both.
        count, _, height, width = noise.shape
        noise = functional.pixel_shuffle(noise.reshape(count, -1, height // 2, width // 2), 2)
        return super().sample(denoiser, noise, given, sampler)

    def sampling_shift(self, noise: Tensor, steps: int) -> float:
        return sampling_shift(patch_count(noise), steps)


def sampling_shift(patches: int, steps: int) -> float:
    lines = {count: (count, slope * patches + offset) for count, (slope, offset) in _SHIFT_LINES.items()}
    return lines[200][1] if patches > _MOST_PATCHES_THAT_HEED_STEPS else along_line(steps, lines[200], lines[10])


def _statistics(vae: Any, latents: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation at each place. The VAE keeps them for each channel and corner of a patch."""
    by_corner = vae.bn.running_mean.float(), (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()
    centre, spread = (one.view(-1, 2, 2).repeat(1, latents.shape[2] // 2, latents.shape[3] // 2) for one in by_corner)
    return centre, spread
