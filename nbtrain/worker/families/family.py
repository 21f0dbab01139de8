"""`Family`: what the rest of nbtrain may ask of a model family."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from nbtrain.models.base import Base
from nbtrain.worker import meter
from nbtrain.worker.families import loading, streaming
from nbtrain.worker.families.values import Conditioning, Noised, Sampler, Storage, Tensors, TextRules, joined_texts
from nbtrain.worker.patches.patch import Patch


class Family(ABC):
    """A part is a component's name in the diffusers layout: `unet`, `transformer`, `vae`, `text_encoder`."""

    classes: ClassVar[Mapping[str, Any]]
    """The class of each part."""
    patches: ClassVar[tuple[Patch, ...]] = ()
    """Changes that make a frozen denoiser cheaper to run, with the same results."""

    def __init__(self, base: Base) -> None:
        self.base, self.text_rules = base, TextRules()
        self.timestep_shift: float | None = None
        """For training a flow model, in place of its scheduler's."""

    @abstractmethod
    def encode_text(self, encoders: Mapping[str, nn.Module], tokens: Tensors) -> Tensors:
        """The text's conditioning, which has at least `states`."""

    @abstractmethod
    def encode_images(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of the latents that the denoiser works on, for pixels from -1 to 1."""

    @abstractmethod
    def decode(self, vae: Any, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def add_noise(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Noised:
        """`levels` are uniform in [0, 1); the family turns them into its own timesteps."""

    @abstractmethod
    def min_snr_weights(self, timesteps: Tensor, gamma: float) -> Tensor: ...

    @abstractmethod
    def predict(self, denoiser: nn.Module, latents: Tensor, timesteps: Tensor, given: Conditioning) -> Tensor: ...

    @abstractmethod
    def sample(self, denoiser: nn.Module, noise: Tensor, given: Conditioning, sampler: Sampler) -> Tensor:
        """Denoise `noise` into latents."""

    @abstractmethod
    def blocks(self, denoiser: Any) -> list[nn.Module]:
        """The units of gradient checkpointing, in the order in which they run."""

    def build(self, part: str) -> Any:
        """The part with untrained weights."""
        return loading.from_config(self.classes[part], self.base.configs[part])

    def empty(self, part: str, dtype: torch.dtype, storage: Storage = "plain", mixed: bool = False) -> Any:
        """The part on the meta device, laid out to compute in `dtype`."""
        return self.extended(part, self._laid_out(part, dtype, storage, mixed))

    def _laid_out(self, part: str, dtype: torch.dtype, storage: Storage, mixed: bool) -> Any:
        with init_empty_weights():
            module = self.build(part)
        quantised = self.blocks(module) if storage == "nf4" else []  # the layers around them are few, and sensitive
        return streaming.lay_out(module, self.base, part, dtype, storage, quantised, mixed)

    def load(
        self, part: str, dtype: torch.dtype, device: torch.device, storage: Storage = "plain", mixed: bool = False
    ) -> Any:
        """The part, frozen, on `device`, computing in `dtype`."""
        base = self.base
        if not (base.file_of(part) or storage == "nf4" or part in base.spec.streamed_parts):
            return self.extended(part, loading.from_folder(self.classes[part], base, part, dtype, device))
        with meter.uncounted():
            module = self.trimmed(part, self._laid_out(part, dtype, storage, mixed))
            streaming.fill(module, base, part, device)
        return self.extended(part, meter.counted(module.to(device)))

    def set_tile(self, vae: Any, pixels: int) -> Any:
        """0 for whole pictures."""
        vae.use_tiling = pixels > 0
        if pixels:
            vae.tile_sample_min_size, vae.tile_latent_min_size = pixels, pixels // self.base.pixels_per_latent
        return vae

    def trimmed(self, part: str, module: Any) -> Any:
        """A part that is about to be streamed in, without what is never run."""
        return module

    def extended(self, part: str, module: Any) -> Any:
        """A part as it is stored, with what the job adds to it."""
        return module

    @functools.cached_property
    def tokenizers(self) -> dict[str, Any]:
        assert self.base.folder
        names = zip(self.base.spec.text_encoders, self.base.spec.tokenizers, strict=True)
        return {part: loading.tokenizer(self.classes[part], self.base.folder / name) for part, name in names}

    def tokenize(self, captions: list[str]) -> Tensors:
        """Token ids for each text encoder, always padded to one length."""
        tokens = {}
        for part, tokenizer in self.tokenizers.items():
            fixed = self.base.spec.token_lengths.get(part)
            length = fixed or min(tokenizer.model_max_length, self.base.token_length(part))
            tokens[part] = tokenizer(
                captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            ).input_ids
        return tokens

    def join_texts(self, texts: list[Tensors]) -> Tensors:
        """Single captions' conditioning as one batch; or their tokens, where the text encoder is trained."""
        return joined_texts(texts)

    def unconditional(self, empty: Tensors) -> Tensors:
        """What guidance steers away from without a negative prompt, given the empty caption's conditioning."""
        return empty

    def guided_prediction(
        self, denoiser: nn.Module, latents: Tensor, timestep: Tensor, given: Conditioning, scale: float
    ) -> Tensor:
        """Classifier-free guidance, in one pass. It is left out at a `scale` of 1, or without a negative text."""
        is_guided = scale != 1 and given.negative is not None
        if is_guided:
            latents, given = torch.cat([latents, latents]), given.for_guidance()
        prediction = self.predict(denoiser, latents.to(given.dtype), timestep.expand(len(latents)), given).float()
        if not is_guided:
            return prediction
        away, toward = prediction.chunk(2)
        return away + scale * (toward - away)
