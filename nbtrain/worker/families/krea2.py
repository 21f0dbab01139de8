"""Implement Krea 2, a single-stream transformer that reads twelve layers of Qwen3-VL and fuses them itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKLQwenImage, Krea2Transformer2DModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3VLTextModel

from nbtrain.worker.families import loading, qwen
from nbtrain.worker.families.flow import from_patches, patch_places, to_patches
from nbtrain.worker.families.qwen_vae import QwenVaeTransformer
from nbtrain.worker.families.values import Conditioning, Tensors

# The model was trained with exactly this text around each caption, and without the first tokens' hidden states.
_BEFORE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial"
    " relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
_AFTER = "<|im_end|>\n<|im_start|>assistant\n"
_UNREAD_TOKENS = 34
_READ_LAYERS = range(2, 36, 3)
_DISTILLED_SHIFT = 1.15


class Krea2(QwenVaeTransformer):
    """The Krea 2 family."""

    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": Krea2Transformer2DModel,
        "vae": AutoencoderKLQwenImage,
        "text_encoder": Qwen3VLTextModel,
    }

    @property
    def read_layers(self) -> list[int]:
        """Return the indices of the text encoder's layers whose hidden states the transformer reads."""
        return list(self.base.configs.get("pipeline", {}).get("text_encoder_select_layers") or _READ_LAYERS)

    def build(self, part: str) -> Any:
        """Build a part. The text encoder is built without its vision tower."""
        config = self.base.configs[part]
        return loading.from_config(self.classes[part], config.get("text_config", config))

    def without_unused_layers(self, part: str, module: Any) -> Any:
        """Drop the text encoder's layers after the last one that is read."""
        if part == "text_encoder":
            return qwen.up_to_layer(self, module, max(self.read_layers))
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        """Return the padded tokens that the transformer reads, and the system prompt's under `unread`."""
        tokenizer = self.tokenizers["text_encoder"]
        most = _UNREAD_TOKENS + self.spec.caption_limit[1]
        rows = tokenizer([_BEFORE + caption for caption in captions], max_length=most, truncation=True).input_ids
        read = self.pad_tokens([row[_UNREAD_TOKENS:] + tokenizer(_AFTER).input_ids for row in rows])
        return read | {"unread": torch.tensor([row[:_UNREAD_TOKENS] for row in rows])}

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Run the encoder on the system prompt and the caption, and keep only the caption's hidden states."""
        read = tokens["text_encoder"]
        ids = torch.cat([tokens.get("unread", read[:, :_UNREAD_TOKENS]), read], 1)
        states = encoders["text_encoder"](ids, output_hidden_states=True, use_cache=False).hidden_states
        return self.masked(torch.cat([states[layer][:, _UNREAD_TOKENS:] for layer in self.read_layers], -1), tokens)

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Predict the velocity.

        diffusers pads every caption to 512 masked tokens. They are left out here, which changes no result.
        """
        states = conditioning.text["states"].unflatten(2, (len(self.read_layers), -1))
        mask = conditioning.text["mask"] > 0
        places = functional.pad(patch_places(latents, 3), (0, 0, mask.shape[1], 0))
        return from_patches(denoiser(to_patches(latents), states, timesteps, places, mask).sample, latents)

    def sampling_shift(self, noise: Tensor, steps: int) -> float:
        """Return the scheduler's shift, or the fixed one of the distilled model."""
        if self.base.takes_negative_prompt:
            return self.shift(noise)
        return _DISTILLED_SHIFT
