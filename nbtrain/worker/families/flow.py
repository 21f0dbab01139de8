"""Implement what the flow-matching families share: the noise schedule, 2x2 patches and Euler sampling."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.core.families.flow import FlowSpec
from nbtrain.models.base import Base
from nbtrain.worker.families.family import Family
from nbtrain.worker.families.values import Conditioning, Noised, SamplingSettings, Start, Tensors

Velocity = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Gives the velocity for a step's index, its latents, its timestep and the timestep that follows."""


class FlowTransformer(Family):
    """The base class of flow-matching transformers. A timestep is the share of noise, from 0 to 1."""

    def __init__(self, base: Base) -> None:
        super().__init__(base)
        assert isinstance(base.spec, FlowSpec)
        self.spec = base.spec
        self._schedule = FlowMatchEulerDiscreteScheduler.from_config(base.configs["scheduler"]).config

    def pad_tokens(self, ids: list[list[int]], padding: int = 0) -> Tensors:
        """Pad token ids to a multiple of the spec's `text_piece`, and return them with their mask.

        The padding goes at the end, where a causal language model's real tokens cannot see it.
        """
        piece = self.spec.text_piece or 1
        length = math.ceil(max(1, *map(len, ids)) / piece) * piece
        mask = torch.arange(length) < torch.tensor([[len(row)] for row in ids])
        padded = [row + [padding] * (length - len(row)) for row in ids]
        return {"text_encoder": torch.tensor(padded), "mask": mask.long()}

    def masked(self, states: Tensor, tokens: Tensors) -> Tensors:
        """Return the text conditioning: the hidden states with their padding zeroed, and the mask."""
        mask = tokens.get("mask", torch.ones_like(tokens["text_encoder"]))
        return {"states": states * mask[..., None], "mask": mask.to(states.dtype)}

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Encode pixels, and apply the VAE's shift and scaling factor."""
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        scale = vae.config.scaling_factor
        return (posterior.mean.float() - vae.config.shift_factor) * scale, posterior.std.float() * scale

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Undo the VAE's scaling factor and shift, and decode."""
        return vae.decode((latents / vae.config.scaling_factor + vae.config.shift_factor).to(vae.dtype)).sample

    def add_noise(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Noised:
        """Interpolate between the latents and the noise. The target is the velocity along that line."""
        shift = self.shift(latents)
        if self.timestep_shift:
            shift = math.log(self.timestep_shift)
        if self.spec.draws_uniformly:
            logits = torch.logit(levels)
        else:
            logits = math.sqrt(2) * torch.erfinv(2 * levels - 1)  # normally distributed
        shares = torch.sigmoid(logits + shift)
        return Noised(torch.lerp(latents, noise, shares.view(-1, 1, 1, 1)), shares, noise - latents)

    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor:
        """Return the Min-SNR weights for a loss on the velocity."""
        # An error in the velocity is the error in the picture divided by the timestep.
        return torch.minimum((1 - timesteps).square(), gamma * timesteps.square())

    def shift(self, latents: Tensor) -> float:
        """Return the logarithm of the scheduler's timestep shift, which can depend on the image's size."""
        config = self._schedule
        if not config.use_dynamic_shifting:
            return math.log(config.shift)
        small = (config.base_image_seq_len, config.base_shift)
        large = (config.max_image_seq_len, config.max_shift)
        return along_line(latents.shape[2] * latents.shape[3] // self.spec.patch**2, small, large)

    def sampling_shift(self, noise: Tensor, steps: int) -> float:
        """Return the logarithm of the timestep shift for sampling in this many steps."""
        return self.shift(noise)

    def sample(
        self, denoiser: nn.Module, start: Start, conditioning: Conditioning, sampler: SamplingSettings
    ) -> Tensor:
        """Sample with Euler steps and classifier-free guidance."""
        sampler = replace(sampler, guidance=sampler.guidance + self.spec.guidance_offset)

        def velocity(step: int, latents: Tensor, timestep: Tensor, following: Tensor) -> Tensor:
            scale = sampler.guidance if sampler.is_guided(step) else 1.0
            return self.guided_prediction(denoiser, latents, timestep, conditioning, scale)

        return self.integrate(start, sampler, self.sampling_shift(start.noise, sampler.steps), velocity)

    def integrate(self, start: Start, sampler: SamplingSettings, shift: float, velocity: Velocity) -> Tensor:
        """Follow the flow from noise to latents."""
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self.base.configs["scheduler"])
        sigmas = np.linspace(1, 1 / sampler.steps, sampler.steps)
        own_sigmas = self.base.configs.get("pipeline", {}).get("sample_sigmas") or ()
        if len(own_sigmas) == sampler.steps:  # a distilled model may bring those that it was made for
            sigmas = np.array(own_sigmas)
        scheduler.set_timesteps(sigmas=sigmas, mu=shift, device=start.noise.device)
        # Picture to picture skips the steps with the most noise.
        skipped = int(sampler.steps - sampler.steps * (sampler.denoise or 1))
        scheduler.set_begin_index(skipped)
        latents = start.noise
        if start.latents is not None:
            latents = torch.lerp(start.latents, start.noise, scheduler.sigmas[skipped])
        for step, timestep in enumerate(scheduler.timesteps[skipped:]):
            following = scheduler.sigmas[skipped + step + 1].to(latents.device)
            latents = scheduler.step(velocity(step, latents, timestep / 1000, following), timestep, latents).prev_sample
        return latents

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """Return the two-stream blocks, followed by any single-stream ones."""
        return [*denoiser.transformer_blocks, *getattr(denoiser, "single_transformer_blocks", [])]


def along_line(x: float, first: tuple[float, float], second: tuple[float, float]) -> float:
    """Return the height at `x` of the line through two points."""
    slope = (second[1] - first[1]) / (second[0] - first[0])
    return x * slope + (first[1] - slope * first[0])


def patch_count(latents: Tensor) -> int:
    """Return how many 2x2 patches, and so tokens, one image's latents have."""
    return latents.shape[2] * latents.shape[3] // 4


def to_patches(latents: Tensor) -> Tensor:
    """Turn latents into one token for each 2x2 patch, row by row."""
    return functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def from_patches(tokens: Tensor, like: Tensor) -> Tensor:
    """Turn tokens back into latents with the height and width of `like`."""
    return functional.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (like.shape[2] // 2, -1)), 2)


def patch_places(latents: Tensor, axes: int) -> Tensor:
    """Return each patch's position ids, with its row and column on the second and third of `axes`."""
    rows, columns = (torch.arange(side // 2, device=latents.device, dtype=torch.float32) for side in latents.shape[2:])
    return functional.pad(torch.cartesian_prod(rows, columns), (1, axes - 3))
