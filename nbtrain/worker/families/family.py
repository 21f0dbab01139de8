"""What the rest of nbtrain may ask of a model family."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from nbtrain.models.base import Base

Tensors = dict[str, Tensor]
"""Tokens or text conditioning, by name, with the batch first."""
Storage = Literal["plain", "nf4", "disk"]
"""How frozen weights are kept. `nf4` is for the denoiser, and `disk` for a large text encoder."""


@dataclass(frozen=True)
class Noised:
    latents: Tensor
    timesteps: Tensor
    target: Tensor


@dataclass(frozen=True)
class Sampler:
    width: int
    height: int
    steps: int
    guidance: float
    guided_share: float = 1.0
    """Only this share of the steps, the first, is guided. The others cost half as much."""

    def is_guided(self, step: int) -> bool:
        return self.guidance > 1 and step < self.guided_share * self.steps


class Family(Protocol):
    """A part is a component's name in the diffusers layout: `unet`, `transformer`, `vae`, `text_encoder`."""

    base: Base

    def build(self, part: str) -> Any:
        """The part with untrained weights."""

    def load(self, part: str, dtype: torch.dtype, device: torch.device, storage: Storage = "plain") -> Any:
        """The part, frozen, on `device`, computing in `dtype`."""

    def tokenize(self, captions: list[str]) -> Tensors:
        """Token ids for each text encoder, always padded to one length."""

    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors: ...

    def unconditional(self, empty: Tensors) -> Tensors:
        """What guidance steers away from without a negative prompt, given the empty caption's conditioning."""

    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of the latents that the denoiser works on, for pixels from -1 to 1."""

    def decode(self, vae: Any, latents: Tensor) -> Tensor: ...

    def add_noise(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Noised:
        """`levels` are uniform in [0, 1); the family turns them into its own timesteps."""

    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor: ...

    def predict(
        self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, text: Tensors, geometry: Tensor
    ) -> Tensor:
        """`geometry` is each picture's original height and width, its crop's top and left, and its height and width."""

    def sample(self, denoiser: nn.Module, noise: Tensor, text: Tensors, negative: Tensors, sampler: Sampler) -> Tensor:
        """Denoise `noise` into latents. The conditioning's dtype is the one to compute in."""

    def streamline(self, denoiser: nn.Module) -> None:
        """Make a frozen denoiser cheaper to run, with the same results. Its adapters are attached first."""

    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """The units of gradient checkpointing, in the order in which they run."""

    def adapter_targets(self, part: str, module: nn.Module, targets: str) -> list[str]:
        """The paths of the layers that a LoRA adapts."""

    def adapter_name(self, part: str, path: str) -> str:
        """A layer's name in an exported LoRA file."""
