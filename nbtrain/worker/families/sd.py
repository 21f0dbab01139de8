"""Implement Stable Diffusion 1.x and 2.x, which have a UNet, a VAE and one CLIP text encoder."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import diffusers
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPTextModel

from nbtrain.core.errors import UserError
from nbtrain.core.prompt_weights import WeightedPrompt
from nbtrain.models.base import Base
from nbtrain.settings.samplers import SAMPLERS
from nbtrain.worker.families import chunks
from nbtrain.worker.families.family import Family
from nbtrain.worker.families.values import Conditioning, Noised, SamplingSettings, Start, Tensors
from nbtrain.worker.patches.gating import GATES_IN_PLACE
from nbtrain.worker.patches.upsampling import FOLDED_UPSAMPLERS

_USUAL_SCALE = 0.18215
_NOISE_SETTINGS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
)


class StableDiffusion(Family):
    """The Stable Diffusion 1.x and 2.x family."""

    classes: ClassVar[Mapping[str, Any]] = {
        "unet": UNet2DConditionModel,
        "vae": AutoencoderKL,
        "text_encoder": CLIPTextModel,
    }
    patches = (FOLDED_UPSAMPLERS, GATES_IN_PLACE)

    def __init__(self, base: Base) -> None:
        if base.prediction_type not in ("epsilon", "v_prediction"):
            raise UserError(
                f'The model predicts "{base.prediction_type}". Set prediction_type to epsilon or v_prediction.'
            )
        super().__init__(base)
        self.predicts_velocity = base.prediction_type == "v_prediction"
        noise_settings = {key: value for key, value in base.configs["scheduler"].items() if key in _NOISE_SETTINGS}
        signal_power = DDIMScheduler(**noise_settings).alphas_cumprod
        self._signal_power = functools.cache(signal_power.to)

    @property
    def chunk_length(self) -> int:
        """Return the number of tokens that CLIP reads at a time, with the start and end tokens."""
        return self.base.token_length("text_encoder")

    def with_job_changes(self, part: str, module: Any) -> Any:
        """Give the UNet input channels for a source image, if the job needs them.

        Their weights start at zero, so the wider UNet predicts what the plain one did.
        """
        if part == "unet" and self.base.is_widened:
            first = module.conv_in
            first.weight = nn.Parameter(functional.pad(first.weight, (0, 0, 0, 0, 0, first.in_channels)), False)
            first.in_channels *= 2
            module.register_to_config(in_channels=first.in_channels)
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        """Return the token ids for each text encoder, in as many chunks as the longest caption needs."""
        most = self.text_rules.most_chunks
        return self.join_texts(
            [chunks.tokenize(self.tokenizers, one, self.chunk_length, most, self.words) for one in captions]
        )

    def tokenize_weighted(self, prompt: WeightedPrompt) -> Tensors:
        """Return the token ids of one prompt for each text encoder, with their weights."""
        return chunks.tokenize_weighted(
            self.tokenizers, prompt, self.chunk_length, self.text_rules.most_chunks, self.words
        )

    def join_texts(self, texts: list[Tensors]) -> Tensors:
        """Join captions of different lengths into one batch, as hidden states or as tokens."""
        if "states" in texts[0]:
            return super().join_texts(texts)
        return chunks.joined_tokens(texts, self.chunk_length)

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Encode each chunk with CLIP, and return the hidden states of the layer that `clip_skip` chooses."""
        encoder: Any = encoders["text_encoder"]
        skip = self.text_rules.clip_skip or 1
        output = encoder(tokens["text_encoder"].view(-1, self.chunk_length), output_hidden_states=skip > 1)
        states = output.last_hidden_state
        if skip > 1:
            last_norm = getattr(encoder, "text_model", encoder).final_layer_norm
            states = last_norm(output.hidden_states[-skip])
        states = chunks.emphasised(states, tokens, "text_encoder")
        return {"states": chunks.side_by_side(states, tokens)}

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Encode pixels, and apply the VAE's scaling factor."""
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        return posterior.mean.float() * vae.config.scaling_factor, posterior.std.float() * vae.config.scaling_factor

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Undo the VAE's scaling factor, and decode."""
        pixels: Tensor = vae.decode((latents / vae.config.scaling_factor).to(vae.dtype)).sample
        return pixels

    def add_noise(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Noised:
        """Add noise by the DDPM schedule. The target is the noise, or the velocity for a v-prediction model."""
        powers = self._signal_power(latents.device)
        timesteps = (levels * len(powers)).long().clamp(max=len(powers) - 1)
        power = powers[timesteps].view(-1, 1, 1, 1)
        signal = power.sqrt()
        noise_scale = (1 - power).sqrt()
        target = noise
        if self.predicts_velocity:
            target = signal * noise - noise_scale * latents
        return Noised(signal * latents + noise_scale * noise, timesteps, target)

    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor:
        """Return the Min-SNR weights for the model's prediction type."""
        power = self._signal_power(timesteps.device)[timesteps]
        snr = power / (1 - power)
        if self.predicts_velocity:
            return snr.clamp(max=gamma) / (snr + 1)
        return (gamma / snr).clamp(max=1)

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Run the UNet. If it has channels for a source image, they get the source, or zeros without one."""
        if self.base.is_widened or self.base.has_source_channels:
            if conditioning.source is None:
                source = torch.zeros_like(latents)
            else:
                # InstructPix2Pix takes the source's latents unscaled.
                scale = self.base.configs["vae"].get("scaling_factor", _USUAL_SCALE)
                source = (conditioning.source / scale).to(latents.dtype)
            latents = torch.cat([latents, source], 1)
        prediction: Tensor = denoiser(latents, timesteps, conditioning.text["states"]).sample
        return prediction

    def sample(
        self, denoiser: nn.Module, start: Start, conditioning: Conditioning, sampler: SamplingSettings
    ) -> Tensor:
        """Sample with one of diffusers' schedulers, and classifier-free guidance."""
        spec = SAMPLERS[sampler.sampler]
        scheduler = getattr(diffusers, spec.scheduler).from_config(self.base.configs["scheduler"], **spec.options)
        scheduler.set_timesteps(sampler.steps, device=start.noise.device)
        options = {}
        if "generator" in inspect.signature(scheduler.step).parameters:
            options["generator"] = start.generators

        latents, timesteps = _beginning(scheduler, start, sampler)
        for index, timestep in enumerate(timesteps):
            # Heun's method predicts twice in each step.
            scale = sampler.guidance if sampler.is_guided(index // scheduler.order) else 1.0
            scaled = scheduler.scale_model_input(latents, timestep)
            if conditioning.source is None or scale == 1:
                prediction = self.guided_prediction(denoiser, scaled, timestep, conditioning, scale)
            else:
                prediction = self._guided_by_both(denoiser, scaled, timestep, conditioning, sampler)
            latents = scheduler.step(prediction, timestep, latents, **options).prev_sample
        return latents

    def _guided_by_both(
        self,
        denoiser: nn.Module,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        sampler: SamplingSettings,
    ) -> Tensor:
        """Predict with InstructPix2Pix's guidance, which has one scale for the source and one for the text."""
        thrice = latents.repeat(3, 1, 1, 1).to(conditioning.dtype)
        predictions = self.predict(denoiser, thrice, timestep.expand(len(thrice)), conditioning.for_source_guidance())
        neither, source, both = predictions.float().chunk(3)
        return neither + (sampler.source_guidance or 1) * (source - neither) + sampler.guidance * (both - source)

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """Return the UNet's resnets and transformer blocks, level by level."""
        found: list[nn.Module] = []
        for level in filter(None, [*denoiser.down_blocks, denoiser.mid_block, *denoiser.up_blocks]):
            for resnet, attention in itertools.zip_longest(level.resnets, getattr(level, "attentions", [])):
                found += [resnet, *getattr(attention, "transformer_blocks", [])]
        return found


def _beginning(scheduler: Any, start: Start, sampler: SamplingSettings) -> tuple[Tensor, Tensor]:
    """Return the first latents and the timesteps. Picture to picture skips the steps with the most noise."""
    if start.latents is None:
        return start.noise * scheduler.init_noise_sigma, scheduler.timesteps
    assert sampler.denoise
    skipped = (sampler.steps - int(sampler.steps * sampler.denoise)) * scheduler.order
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(skipped)
    timesteps = scheduler.timesteps[skipped:]
    return scheduler.add_noise(start.latents, start.noise, timesteps[:1]), timesteps
