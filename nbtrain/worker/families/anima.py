"""Anima: a Cosmos transformer on one frame. A small model turns Qwen3's states and T5's tokens into its text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import AnimaTextConditioner, AutoencoderKLQwenImage, CosmosTransformer3DModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3Model

from nbtrain.worker.families.qwen_vae import QwenVaeTransformer
from nbtrain.worker.families.values import Conditioning, Tensors

_MOST_PATCHES = 1024  # along one side; the config's limit is only the length of a range


class Anima(QwenVaeTransformer):
    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": CosmosTransformer3DModel,
        "vae": AutoencoderKLQwenImage,
        "text_encoder": Qwen3Model,
        "text_conditioner": AnimaTextConditioner,
    }

    def build(self, part: str) -> Any:
        module = super().build(part)
        if part == "transformer":
            module.register_to_config(concat_padding_mask=False)  # stock needs torchvision to resize these zeros
            module.rope.max_size = [_MOST_PATCHES]
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        tokens: Tensors = {}
        for part, tokenizer in self.tokenizers.items():
            ids = tokenizer(captions, max_length=self.base.token_length(part), truncation=True).input_ids
            padded = self.in_pieces(ids)
            tokens |= {part: padded["text_encoder"], f"{part}_mask": padded["mask"]}
        return tokens

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        read, written = (tokens.get(f"{part}_mask", torch.ones_like(tokens[part])) for part in self.spec.text_encoders)
        states = encoders["text_encoder"](tokens["text_encoder"], use_cache=False).last_hidden_state * read[..., None]
        # An empty caption has no token. It gets one of zeros, since kernels differ on a row that is all masked.
        read = functional.pad(read[:, 1:], (1, 0), value=1)
        return {"states": encoders["text_conditioner"](states, tokens["text_conditioner"], written, read)}

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        frames, has_mask = latents[:, :, None], self.base.configs["transformer"]["concat_padding_mask"]
        padding = torch.zeros_like(frames[:, :1]) if has_mask else None
        return denoiser(frames, timesteps, given.text["states"], condition_mask=padding).sample[:, :, 0]
