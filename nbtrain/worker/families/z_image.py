"""Implement Z-Image, a single-stream transformer whose time runs from noise to image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKL, ZImageTransformer2DModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3Model

from nbtrain.worker.families import qwen
from nbtrain.worker.families.flow import FlowTransformer, patch_places
from nbtrain.worker.families.values import Conditioning, Tensors
from nbtrain.worker.patches.swiglu import LEAN_GATES

_MULTIPLE = 32  # image and text tokens are padded to a multiple of this with learned tokens, which are attended to
_PATCH = "2-1"


class BatchedTransformer(ZImageTransformer2DModel):
    """Z-Image's transformer on padded batches.

    diffusers' version takes lists that are cut to each caption's length, which makes the host wait for the device.
    """

    def forward(self, latents: Tensor, times: Tensor, states: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        """Refine the image and text tokens separately, and then run them through the main layers together."""
        count, channels, height, width = latents.shape
        time = self.t_embedder(times * self.t_scale).type_as(latents)
        lengths = (mask.sum(1, keepdim=True) + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE

        squares = latents.view(count, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 3, 5, 1)
        image = self.all_x_embedder[_PATCH](squares.reshape(count, -1, 4 * channels))
        positions = patch_places(latents, 3).long() + functional.pad(lengths[:, :, None] + 1, (0, 2))
        patches = image.shape[1]
        padding = -image.shape[1] % _MULTIPLE
        image = torch.cat([image, self.x_pad_token.expand(count, padding, -1)], 1)
        image_rotations = self._rotations(functional.pad(positions, (0, 0, 0, padding)))
        for block in self.noise_refiner:
            image = block(image, None, image_rotations, time)

        text_positions = torch.arange(1, mask.shape[1] + 1, device=mask.device).expand(count, -1)
        text = torch.where(mask[..., None], self.cap_embedder(states), self.cap_pad_token)
        attended = text_positions <= lengths
        text_rotations = self._rotations(functional.pad(text_positions[..., None], (0, 2)))
        for block in self.context_refiner:
            text = block(text, attended, text_rotations)

        attended = functional.pad(attended, (image.shape[1], 0), value=True)
        tokens = torch.cat([image, text], 1)
        rotations = torch.cat([image_rotations, text_rotations], 1)
        for block in self.layers:
            tokens = block(tokens, attended, rotations, time)
        squares = self.all_final_layer[_PATCH](tokens[:, :patches], c=time).view(squares.shape)
        return squares.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)

    def _rotations(self, positions: Tensor) -> Tensor:
        return self.rope_embedder(positions.flatten(0, 1)).unflatten(0, positions.shape[:2])


class ZImage(FlowTransformer):
    """The Z-Image family."""

    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": BatchedTransformer,
        "vae": AutoencoderKL,
        "text_encoder": Qwen3Model,
    }
    patches = (LEAN_GATES,)

    @property
    def read_layer(self) -> int:
        """Return the index of the text encoder's second-to-last layer, which the transformer reads."""
        return int(self.base.configs["text_encoder"]["num_hidden_layers"]) - 1

    def without_unused_layers(self, part: str, module: Any) -> Any:
        """Drop the text encoder's last layer."""
        if part == "text_encoder":
            return qwen.up_to_layer(self, module, self.read_layer)
        return module

    def tokenize(self, captions: list[str]) -> Tensors:
        """Wrap each caption in the chat template, and return the padded tokens with their mask."""
        texts = qwen.as_chats(self, captions, thinking=True)
        most = self.base.token_length("text_encoder")
        return self.pad_tokens(self.tokenizers["text_encoder"](texts, max_length=most, truncation=True).input_ids)

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Return the hidden states of `read_layer`, with their mask."""
        ids = tokens["text_encoder"]
        states = encoders["text_encoder"](ids, output_hidden_states=True, use_cache=False).hidden_states
        return self.masked(states[self.read_layer], tokens)

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Predict the velocity. The model's time runs the other way, so the timestep and the result are flipped."""
        return -denoiser(
            latents.contiguous(), 1 - timesteps, conditioning.text["states"], conditioning.text["mask"] > 0
        )

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """Return the two refiners' blocks, followed by the main layers."""
        return [*denoiser.noise_refiner, *denoiser.context_refiner, *denoiser.layers]
