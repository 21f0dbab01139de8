"""`Base`: what a base model is, and where its files are."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import Config, FamilySpec

_LARGE_MODELS_RESOLUTION = 512  # the published recipes' size; 1024 px is over three times the work


@dataclass(frozen=True)
class HubLocation:
    repo: str
    revision: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class Base:
    """`describe` fills in what can be known without weights; `fetch` adds the paths and `identity`."""

    family: str
    configs: dict[str, Config]
    has_safety_checker: bool = False
    hub: HubLocation | None = None
    folder: Path | None = None
    """A diffusers folder. Beside `single_file`, it supplies only the tokenizers."""
    single_file: Path | None = None
    identity: str = ""
    """The Hub commit, or a fingerprint of the files."""
    notes: tuple[str, ...] = ()

    @property
    def spec(self) -> FamilySpec:
        return FAMILIES[self.family]

    @property
    def prediction_type(self) -> str:
        return self.spec.prediction_type or str(self.configs["scheduler"].get("prediction_type", "epsilon"))

    @property
    def pixels_per_latent(self) -> int:
        return 1 << (len(self.configs["vae"]["block_out_channels"]) - 1)

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        scale = self.pixels_per_latent
        return self.configs["vae"].get("latent_channels", 4), height // scale, width // scale

    @property
    def size_multiple(self) -> int:
        """Of a picture's sides, in pixels."""
        return max(8, self.pixels_per_latent * self.spec.patch)

    def token_length(self, encoder: str) -> int:
        return self.spec.token_lengths.get(encoder) or int(self.configs[encoder].get("max_position_embeddings", 77))

    @property
    def resolution(self) -> int:
        if self.spec.large_parts:
            return min(_LARGE_MODELS_RESOLUTION, int(self.configs["vae"].get("sample_size", 32)))
        side = self.configs[self.spec.denoiser].get("sample_size") or 64
        return int(side if isinstance(side, int) else side[0]) * self.pixels_per_latent

    @property
    def is_full_size(self) -> bool:
        config = self.configs[self.spec.denoiser]
        widths = config.get("block_out_channels") or [config["num_attention_heads"] * config["attention_head_dim"]]
        return bool(max(widths) >= 640)

    @property
    def takes_negative_prompt(self) -> bool:
        """A model with distilled guidance makes one prediction a step, and steers away from nothing."""
        return self.spec.takes_negative_prompt and not self.configs.get("pipeline", {}).get("is_distilled")

    @property
    def licence(self) -> str | None:
        """The family's, unless this is a sibling of another shape, which may have other terms."""
        own, usual = self.configs[self.spec.denoiser], self.spec.configs[self.spec.denoiser]
        is_sibling = self.spec.large_parts and any(own.get(name) != value for name, value in usual.items())
        return self.spec.licence if self.is_full_size and not is_sibling else None
