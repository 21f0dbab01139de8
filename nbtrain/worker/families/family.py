"""Define `Family`, the interface through which the worker uses a kind of model."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from accelerate import init_empty_weights
from PIL import Image
from torch import Tensor, nn

from nbtrain.core.prompt_weights import WeightedPrompt
from nbtrain.models.base import Base
from nbtrain.worker import meter
from nbtrain.worker.families import loading, streaming
from nbtrain.worker.families.values import (
    Conditioning,
    Noised,
    SamplingSettings,
    Start,
    Storage,
    Tensors,
    TextRules,
    joined_texts,
)
from nbtrain.worker.patches.patch import Patch


class Family(ABC):
    """Load, encode, predict and sample for one model family.

    A part is a component's name in the diffusers layout, such as `unet`, `transformer`, `vae` or `text_encoder`.
    """

    classes: ClassVar[Mapping[str, Any]]
    """The class of each part."""
    patches: ClassVar[tuple[Patch, ...]] = ()
    """Changes that make a frozen denoiser cheaper to run, with the same results."""

    def __init__(self, base: Base) -> None:
        self.base = base
        self.text_rules = TextRules()
        self.words: Mapping[str, list[int]] = {}
        """The ids of each word that the loaded text encoders have an embedding for."""
        self.timestep_shift: float | None = None
        """The shift that a flow model trains with, or None for its scheduler's."""

    @abstractmethod
    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """Return the text conditioning for `tokens`, which has at least the key `states`."""

    @abstractmethod
    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and deviation of the denoiser's latents, for pixels from -1 to 1."""

    @abstractmethod
    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Decode the denoiser's latents into pixels from -1 to 1."""

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Noised:
        """Return the noisy latents, their timesteps and the target. `levels` are uniform in [0, 1)."""

    @abstractmethod
    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor:
        """Return each timestep's loss weight under Min-SNR weighting."""

    @abstractmethod
    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, conditioning: Conditioning) -> Tensor:
        """Run the denoiser once, and return its estimate of the target that `add_noise` defines."""

    @abstractmethod
    def sample(
        self, denoiser: nn.Module, start: Start, conditioning: Conditioning, sampler: SamplingSettings
    ) -> Tensor:
        """Denoise `start` into latents."""

    @abstractmethod
    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """Return the blocks that can be checkpointed, in the order in which they run."""

    def build(self, part: str) -> Any:
        """Build a part from its config, with untrained weights."""
        return loading.from_config(self.classes[part], self.base.configs[part])

    def build_empty(self, part: str) -> Any:
        """Build a part with its usual layers, on the meta device."""
        with init_empty_weights():
            return self.build(part)

    def empty(self, part: str, dtype: torch.dtype, storage: Storage = "plain", mixed: bool = False) -> Any:
        """Build a part on the meta device, with the layers that `load` would give it."""
        return self.with_job_changes(part, self._on_meta(part, dtype, storage, mixed))

    def _on_meta(self, part: str, dtype: torch.dtype, storage: Storage, mixed: bool) -> Any:
        module = self.build_empty(part)
        quantised = []
        if storage in ("nf4", "stored"):
            quantised = [module]
            if part == self.base.spec.denoiser:
                quantised = self.blocks(module)  # the layers around them are few and sensitive
        return streaming.set_up_layers(module, self.base, part, dtype, storage, quantised, mixed)

    def load(
        self, part: str, dtype: torch.dtype, device: torch.device, storage: Storage = "plain", mixed: bool = False
    ) -> Any:
        """Load a part with frozen weights onto `device`, to compute in `dtype`."""
        base = self.base
        is_streamed = part in base.spec.streamed_parts
        if part in base.parts_in_folder and storage != "nf4" and not is_streamed:
            return self.with_job_changes(part, loading.from_folder(self.classes[part], base, part, dtype, device))
        # Only the file tells which layers are quantised.
        first_storage = "plain" if storage == "stored" else storage
        with meter.uncounted():
            module = self.without_unused_layers(part, self._on_meta(part, dtype, first_storage, mixed))
            streaming.fill(module, base, part, device, dtype, storage)
        return self.with_job_changes(part, meter.counted(module.to(device)))

    def set_tile(self, vae: Any, pixels: int) -> Any:
        """Make the VAE work in square tiles of this many pixels, or on whole images for 0, and return it."""
        vae.use_tiling = pixels > 0
        if pixels:
            vae.tile_sample_min_size = pixels
            vae.tile_latent_min_size = pixels // self.base.pixels_per_latent
        return vae

    def without_unused_layers(self, part: str, module: Any) -> Any:
        """Return a part without the layers that are never run, so that their weights are not loaded."""
        return module

    def with_job_changes(self, part: str, module: Any) -> Any:
        """Return a loaded part with whatever the job adds to its architecture. By default, that is nothing."""
        return module

    @functools.cached_property
    def tokenizers(self) -> dict[str, Any]:
        """Return the tokenizer of each text encoder, by the encoder's part name."""
        names = zip(self.base.spec.text_encoders, self.base.spec.tokenizers, strict=True)
        return {part: loading.tokenizer(self.classes[part], self.base.tokenizer_folder(name)) for part, name in names}

    def tokenize(self, captions: list[str]) -> Tensors:
        """Return the token ids for each text encoder, padded to a fixed length."""
        tokens = {}
        for part, tokenizer in self.tokenizers.items():
            fixed = self.base.spec.token_lengths.get(part)
            length = fixed or min(tokenizer.model_max_length, self.base.token_length(part))
            tokens[part] = tokenizer(
                captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            ).input_ids
        return tokens

    def tokenize_weighted(self, prompt: WeightedPrompt) -> Tensors:
        """Return the tokens of one prompt with their weights. Only a family that reads in chunks can."""
        raise NotImplementedError

    def tokenize_with_sources(self, caption: str, sources: list[Image.Image]) -> Tensors:
        """Return the inputs for one caption together with its pair's sources. Only a family whose encoder sees can."""
        raise NotImplementedError

    def join_texts(self, texts: list[Tensors]) -> Tensors:
        """Join single captions' conditioning into one batch, or their tokens if the text encoder is trained."""
        return joined_texts(texts)

    def unconditional(self, empty: Tensors) -> Tensors:
        """Return the conditioning that stands for no negative prompt, given the empty caption's."""
        return empty

    def guided_prediction(
        self, denoiser: nn.Module, latents: Tensor, timestep: Tensor, conditioning: Conditioning, scale: float
    ) -> Tensor:
        """Predict with classifier-free guidance in one pass. A `scale` of 1, or no negative text, turns it off."""
        is_guided = scale != 1 and conditioning.negative is not None
        if is_guided:
            latents = torch.cat([latents, latents])
            conditioning = conditioning.for_guidance()
        prediction = self.predict(
            denoiser, latents.to(conditioning.dtype), timestep.expand(len(latents)), conditioning
        ).float()
        if not is_guided:
            return prediction
        negative, positive = prediction.chunk(2)
        return negative + scale * (positive - negative)
