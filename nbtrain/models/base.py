"""`Base`: what a base model is, and where its files are."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nbtrain.families.catalog import FAMILIES, Config, FamilySpec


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
        return str(self.configs["scheduler"].get("prediction_type", "epsilon"))

    @property
    def pixels_per_latent(self) -> int:
        return 1 << (len(self.configs["vae"]["block_out_channels"]) - 1)

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        scale = self.pixels_per_latent
        return self.configs["vae"].get("latent_channels", 4), height // scale, width // scale

    def token_length(self, encoder: str) -> int:
        return int(self.configs[encoder].get("max_position_embeddings", 77))

    @property
    def resolution(self) -> int:
        side = self.configs["unet"].get("sample_size") or 64
        return int(side if isinstance(side, int) else side[0]) * self.pixels_per_latent

    @property
    def is_full_size(self) -> bool:
        return bool(max(self.configs["unet"]["block_out_channels"]) >= 640)
