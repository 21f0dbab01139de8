"""Implement FLUX.2 klein, which reads three of Qwen3's layers and normalises its latents by patch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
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
from nbtrain.worker.families.values import Conditioning, SamplingSettings, Start, Tensors

READ_LAYERS = (9, 18, 27)
_SOURCE_FRAME = 10
# The model's makers fitted its sampling shift as lines in the number of patches: slope and offset, by step count.
_SHIFT_LINES = {10: (8.73809524e-05, 1.89833333), 200: (0.00016927, 0.45666666)}
_MAX_PATCHES_FOR_INTERPOLATION = 4300


class Flux2VaeTransformer(FlowTransformer):
    """The base class of families with FLUX.2's VAE."""

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Encode pixels, and normalise the latents with the VAE's batch norm statistics."""
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        mean, std = _statistics(vae, posterior.mean)
        return (posterior.mean.float() - mean) / std, posterior.std.float() / std

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Undo the normalisation, and decode."""
        mean, std = _statistics(vae, latents)
        return vae.decode((latents * std + mean).to(vae.dtype)).sample


class Klein(Flux2VaeTransformer):
    """The FLUX.2 klein family."""

    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": Flux2Transformer2DModel,
        "vae": AutoencoderKLFlux2,
        "text_encoder": Qwen3Model,
    }

    def without_unused_layers(self, part: str, module: Any) -> Any:
        """Drop the text encoder's layers after the last one that is read."""
        if part == "text_encoder":
            return qwen.up_to_layer(self, module, READ_LAYERS[-1])
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        """Wrap each caption in the chat template, and pad it to the full length."""
        tokenizer = self.tokenizers["text_encoder"]
        length = self.base.token_length("text_encoder")
        texts = qwen.as_chats(self, captions, thinking=False)
        tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return {"text_encoder": tokens.input_ids, "mask": tokens.attention_mask}

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Return the hidden states of `READ_LAYERS`, joined along the channels."""
        states = encoders["text_encoder"](
            tokens["text_encoder"], attention_mask=tokens.get("mask"), output_hidden_states=True, use_cache=False
        ).hidden_states
        return {"states": torch.cat([states[layer] for layer in READ_LAYERS], dim=-1)}

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Predict the velocity. The sources' tokens follow the target's, each positioned as a later frame."""
        words = torch.arange(conditioning.text["states"].shape[1], device=latents.device, dtype=torch.float32)
        patches = to_patches(latents)
        places = patch_places(latents, 4)
        for number, source in enumerate(conditioning.sources, 1):
            source_places = functional.pad(patch_places(source, 4)[:, 1:], (1, 0), value=number * _SOURCE_FRAME)
            patches = torch.cat([patches, to_patches(source.to(latents.dtype))], 1)
            places = torch.cat([places, source_places])
        tokens = denoiser(
            hidden_states=patches,
            encoder_hidden_states=conditioning.text["states"],
            timestep=timesteps,
            img_ids=places,
            txt_ids=functional.pad(words[:, None], (3, 0)),
        ).sample
        return from_patches(tokens[:, : patch_count(latents)], latents)

    def sample(
        self, denoiser: nn.Module, start: Start, conditioning: Conditioning, sampler: SamplingSettings
    ) -> Tensor:
        """Sample from noise that is laid out by patch, so that a seed gives the same image as in diffusers."""
        return super().sample(denoiser, with_noise_by_patch(start), conditioning, sampler)

    def sampling_shift(self, noise: Tensor, steps: int) -> float:
        """Return the shift that the model's makers fitted for this image size and step count."""
        return sampling_shift(patch_count(noise), steps)


def with_noise_by_patch(start: Start) -> Start:
    """Return the start with its noise in the order in which diffusers draws it for FLUX.2 and FLUX.3."""
    count, _, height, width = start.noise.shape
    noise = functional.pixel_shuffle(start.noise.reshape(count, -1, height // 2, width // 2), 2)
    return replace(start, noise=noise)


def sampling_shift(patches: int, steps: int) -> float:
    """Return the logarithm of klein's timestep shift, interpolated between the lines for 10 and 200 steps."""
    points = {count: (count, slope * patches + offset) for count, (slope, offset) in _SHIFT_LINES.items()}
    if patches > _MAX_PATCHES_FOR_INTERPOLATION:
        return points[200][1]
    return along_line(steps, points[200], points[10])


def _statistics(vae: Any, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and deviation of each latent pixel. The VAE stores them by channel and corner of a patch."""
    by_corner = vae.bn.running_mean.float(), (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()
    mean, std = (one.view(-1, 2, 2).repeat(1, latents.shape[2] // 2, latents.shape[3] // 2) for one in by_corner)
    return mean, std
