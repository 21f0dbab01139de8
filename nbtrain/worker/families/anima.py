"""Implement Anima, a Cosmos video transformer that is run on one frame.

Its text conditioning comes from a small model that combines Qwen3's hidden states with T5's tokens.
"""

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

_MAX_PATCHES = 1024  # along one side; the config's limit is only the length of a range


class Anima(QwenVaeTransformer):
    """The Anima family."""

    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": CosmosTransformer3DModel,
        "vae": AutoencoderKLQwenImage,
        "text_encoder": Qwen3Model,
        "text_conditioner": AnimaTextConditioner,
    }

    def build(self, part: str) -> Any:
        """Build a part, and let the transformer take images of any size without torchvision."""
        module = super().build(part)
        if part == "transformer":
            module.register_to_config(concat_padding_mask=False)  # stock needs torchvision to resize these zeros
            module.rope.max_size = [_MAX_PATCHES]
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        """Return each tokenizer's padded ids, and their masks under `<part>_mask`."""
        tokens: Tensors = {}
        for part, tokenizer in self.tokenizers.items():
            ids = tokenizer(captions, max_length=self.base.token_length(part), truncation=True).input_ids
            padded = self.pad_tokens(ids)
            tokens |= {part: padded["text_encoder"], f"{part}_mask": padded["mask"]}
        return tokens

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Run Qwen3, and pass its hidden states and T5's tokens through the text conditioner."""
        qwen_mask, t5_mask = (
            tokens.get(f"{part}_mask", torch.ones_like(tokens[part])) for part in self.spec.text_encoders
        )
        encoder = encoders["text_encoder"]
        states = encoder(tokens["text_encoder"], use_cache=False).last_hidden_state * qwen_mask[..., None]
        # An empty caption has no token. It gets one of zeros, since kernels differ on a row that is all masked.
        qwen_mask = functional.pad(qwen_mask[:, 1:], (1, 0), value=1)
        return {"states": encoders["text_conditioner"](states, tokens["text_conditioner"], t5_mask, qwen_mask)}

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Predict the velocity, treating each image as a video of one frame."""
        frames = latents[:, :, None]
        padding = None
        if self.base.configs["transformer"]["concat_padding_mask"]:
            padding = torch.zeros_like(frames[:, :1])
        return denoiser(frames, timesteps, conditioning.text["states"], condition_mask=padding).sample[:, :, 0]
