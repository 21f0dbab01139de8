"""Z-Image: one stream of picture and text tokens, whose time runs from noise to picture."""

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

_MULTIPLE = 32  # the model fills both kinds of token up to this with learned ones, and attends to those too
_PATCH = "2-1"


class BatchedTransformer(ZImageTransformer2DModel):
    """The stock one takes lists, cut to each caption's length, which the host would have to wait for."""

    def forward(self, latents: Tensor, times: Tensor, states: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        count, channels, height, width = latents.shape
        time = self.t_embedder(times * self.t_scale).type_as(latents)
        lengths = (mask.sum(1, keepdim=True) + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE

        squares = latents.view(count, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 3, 5, 1)
        picture = self.all_x_embedder[_PATCH](squares.reshape(count, -1, 4 * channels))
        places = patch_places(latents, 3).long() + functional.pad(lengths[:, :, None] + 1, (0, 2))
        patches, filling = picture.shape[1], -picture.shape[1] % _MULTIPLE
        picture = torch.cat([picture, self.x_pad_token.expand(count, filling, -1)], 1)
        of_picture = self._rotations(functional.pad(places, (0, 0, 0, filling)))
        for block in self.noise_refiner:
            picture = block(picture, None, of_picture, time)

        words = torch.arange(1, mask.shape[1] + 1, device=mask.device).expand(count, -1)
        text, attended = torch.where(mask[..., None], self.cap_embedder(states), self.cap_pad_token), words <= lengths
        of_text = self._rotations(functional.pad(words[..., None], (0, 2)))
        for block in self.context_refiner:
            text = block(text, attended, of_text)

        attended = functional.pad(attended, (picture.shape[1], 0), value=True)
        tokens, rotations = torch.cat([picture, text], 1), torch.cat([of_picture, of_text], 1)
        for block in self.layers:
            tokens = block(tokens, attended, rotations, time)
        squares = self.all_final_layer[_PATCH](tokens[:, :patches], c=time).view(squares.shape)
        return squares.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape)

    def _rotations(self, places: Tensor) -> Tensor:
        return self.rope_embedder(places.flatten(0, 1)).unflatten(0, places.shape[:2])


class ZImage(FlowTransformer):
    classes: ClassVar[Mapping[str, Any]] = {
        "transformer": BatchedTransformer,
        "vae": AutoencoderKL,
        "text_encoder": Qwen3Model,
    }

    @property
    def read_layer(self) -> int:
        return int(self.base.configs["text_encoder"]["num_hidden_layers"]) - 1

    def trimmed(self, part: str, module: Any) -> Any:
        return qwen.up_to_layer(self, module, self.read_layer) if part == "text_encoder" else module

    def tokenize(self, captions: list[str]) -> Tensors:
        texts, most = qwen.as_chats(self, captions, thinking=True), self.base.token_length("text_encoder")
        return self.in_pieces(self.tokenizers["text_encoder"](texts, max_length=most, truncation=True).input_ids)

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        ids = tokens["text_encoder"]
        states = encoders["text_encoder"](ids, output_hidden_states=True, use_cache=False).hidden_states
        return self.masked(states[self.read_layer], tokens)

    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor:
        return -denoiser(latents.contiguous(), 1 - timesteps, given.text["states"], given.text["mask"] > 0)

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        return [*denoiser.noise_refiner, *denoiser.context_refiner, *denoiser.layers]
