"""Implement FLUX.3 klein, which reads eight of Qwen3-VL's layers, and attends to a caption's padding too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKLFlux2, Flux3Transformer2DModel
from diffusers.models.transformers.transformer_flux3 import Flux3AttnProcessor
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3VLTextModel

from nbtrain.worker.families import loading, qwen
from nbtrain.worker.families.flow import from_patches, patch_places, to_patches
from nbtrain.worker.families.klein import Flux2VaeTransformer, with_noise_by_patch
from nbtrain.worker.families.values import Conditioning, SamplingSettings, Start, Tensors

READ_LAYERS = range(4, 33, 4)
_PLACE_SCALE = 0.5
_PADDING_POSITION = 1


class _MaskingProcessor(Flux3AttnProcessor):
    """Attention that takes a mask along with its rotations, since the blocks pass nothing else on."""

    def __call__(self, attn: Any, states: Tensor, unused_mask: None, rotations: Any) -> Tensor:
        cosines, sines, mask = rotations
        return super().__call__(attn, states, mask, (cosines, sines))


class BatchedTransformer(Flux3Transformer2DModel):
    """FLUX.3's transformer on captions of several lengths.

    diffusers' version has no mask for that, and works out the same modulation again for every token.
    """

    def forward(  # type: ignore[override]
        self, latents: Tensor, times: Tensor, end_times: Tensor, states: Tensor, mask: Tensor, sources: list[Tensor]
    ) -> Tensor:
        """Refine the sources, the text and the picture apart, and then run them through the joint blocks."""
        time = self._embedded(times, end_times, latents.dtype)
        clean_time = self._embedded(torch.zeros_like(times), end_times, latents.dtype)

        def refined(blocks: Any, tokens: Tensor, modulation: Tensor, places: Tensor, mask: Tensor | None) -> Tensor:
            rotations = (*self.pos_embed(places), mask)
            for block in blocks:
                tokens = block(tokens, modulation, rotations)
            return tokens

        def modulations(stream: str, time: Tensor) -> tuple[Tensor, Tensor]:
            activated = functional.silu(time)
            return self.early_stream_modulations[stream](activated), self.single_stream_modulations[stream](activated)

        if sources:
            early, source_modulation = modulations("image_cond", clean_time)
            source_places = torch.cat([_places(source, -number) for number, source in enumerate(sources, 1)])
            source_tokens = self.x_embedders["image_cond"](torch.cat([to_patches(source) for source in sources], 1))
            source_tokens = refined(self.mode_blocks["image_cond"], source_tokens, early, source_places, None)

        early, text_modulation = modulations("txt", clean_time)
        words = torch.arange(states.shape[1], device=states.device, dtype=torch.float32)
        text_places = functional.pad(words[:, None], (3, 0))
        mask = mask[:, None, None]
        text = refined(self.txt_mode_blocks, self.context_embedder(states), early, text_places, mask)

        early, modulation = modulations("image", time)
        places = _places(latents, 0)
        tokens = refined(self.mode_blocks["image"], self.x_embedders["image"](to_patches(latents)), early, places, None)

        patches = tokens.shape[1]
        if sources:
            for_sources = source_modulation.expand(-1, source_tokens.shape[1], -1)
            modulation = torch.cat([modulation.expand(-1, patches, -1), for_sources], 1)
            tokens = torch.cat([tokens, source_tokens], 1)
            places = torch.cat([places, source_places])
        mask = functional.pad(mask, (0, tokens.shape[1]), value=True)
        rotations = (*self.pos_embed(torch.cat([text_places, places])), mask)
        for block in self.single_transformer_blocks:
            text, tokens = block(tokens, text, modulation, text_modulation, rotations)
        return from_patches(self.proj_out(self.norm_out(tokens[:, :patches], time)), latents)

    def _embedded(self, times: Tensor, end_times: Tensor, dtype: torch.dtype) -> Tensor:
        embedded = self.timestep_embedder(self.time_proj(times * 1000).to(dtype))
        if self.config.flow_map:
            embedded = embedded + self.target_timestep_embedder(self.time_proj(end_times * 1000).to(dtype))
        return embedded[:, None]


class Flux3(Flux2VaeTransformer):
    """The FLUX.3 klein family."""

    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": BatchedTransformer,
        "vae": AutoencoderKLFlux2,
        "text_encoder": Qwen3VLTextModel,
    }

    def build(self, part: str) -> Any:
        """Build a part. The text encoder is built without its vision tower."""
        config = self.base.configs[part]
        module = loading.from_config(self.classes[part], config.get("text_config", config))
        if part == "transformer":
            module.set_attn_processor(_MaskingProcessor())
        return module

    def without_unused_layers(self, part: str, module: Any) -> Any:
        """Drop the text encoder's layers after the last one that is read."""
        if part == "text_encoder":
            return qwen.up_to_layer(self, module, READ_LAYERS[-1])
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        """Wrap each caption in the chat template, and pad it with the tokenizer's own token."""
        tokenizer = self.tokenizers["text_encoder"]
        texts = qwen.as_chats(self, captions, thinking=True)
        ids = tokenizer(texts, max_length=self.base.token_length("text_encoder"), truncation=True).input_ids
        return self.pad_tokens(ids, tokenizer.pad_token_id)

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Return the hidden states of `READ_LAYERS`, joined along the channels. The padding's count as text."""
        ids = tokens["text_encoder"]
        mask = tokens.get("mask", torch.ones_like(ids))
        positions = torch.where(mask > 0, torch.arange(ids.shape[1], device=ids.device), _PADDING_POSITION)
        states = encoders["text_encoder"](
            ids, attention_mask=mask, position_ids=positions, output_hidden_states=True, use_cache=False
        ).hidden_states
        joined = torch.cat([states[layer] for layer in READ_LAYERS], dim=-1)
        return {"states": joined, "mask": torch.ones_like(ids, dtype=joined.dtype)}

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Predict the velocity at these timesteps."""
        return self._velocity(denoiser, latents, timesteps, timesteps, conditioning)

    def sample(
        self, denoiser: nn.Module, start: Start, conditioning: Conditioning, sampler: SamplingSettings
    ) -> Tensor:
        """Sample with Euler steps. The distilled model gives the mean velocity up to the end of each."""
        start = with_noise_by_patch(start)
        if self.base.takes_negative_prompt:
            return super().sample(denoiser, start, conditioning, sampler)

        def velocity(step: int, latents: Tensor, timestep: Tensor, following: Tensor) -> Tensor:
            count = len(latents)
            latents = latents.to(conditioning.dtype)
            return self._velocity(
                denoiser, latents, timestep.expand(count), following.expand(count), conditioning
            ).float()

        return self.integrate(start, sampler, self.shift(start.noise), velocity)

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """Return the blocks of the sources, of the text and of the picture, and then the joint ones."""
        streams = denoiser.mode_blocks
        return [
            *streams["image_cond"],
            *denoiser.txt_mode_blocks,
            *streams["image"],
            *denoiser.single_transformer_blocks,
        ]

    def _velocity(
        self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, end_times: Tensor, conditioning: Conditioning
    ) -> Tensor:
        text = conditioning.text
        sources = [source.to(latents.dtype) for source in conditioning.sources]
        return denoiser(latents, timesteps, end_times, text["states"], text["mask"] > 0, sources)


def _places(latents: Tensor, index: int) -> Tensor:
    """Return each patch's position ids. `index` is 0 for the picture, and minus its number for a source."""
    return functional.pad(patch_places(latents, 3) * _PLACE_SCALE, (0, 1), value=index)
