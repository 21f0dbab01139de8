"""`Base`: what a base model is, and where its files are."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import Config, FamilySpec

_FULL_SIZE_WIDTH = 640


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
        return self.spec.prediction_type(self.configs)

    @property
    def pixels_per_latent(self) -> int:
        return self.spec.pixels_per_latent(self.configs)

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        scale = self.pixels_per_latent
        return self.spec.latent_channels(self.configs), height // scale, width // scale

    @property
    def size_multiple(self) -> int:
        """Of a picture's sides, in pixels."""
        return max(8, self.pixels_per_latent * self.spec.patch)

    def token_length(self, encoder: str) -> int:
        return self.spec.token_length(self.configs, encoder)

    @property
    def resolution(self) -> int:
        return self.spec.resolution(self.configs)

    @property
    def is_full_size(self) -> bool:
        return self.spec.width(self.configs) >= _FULL_SIZE_WIDTH

    @property
    def takes_negative_prompt(self) -> bool:
        return self.spec.takes_negative_prompt(self.configs)

    @property
    def licence(self) -> str | None:
        return self.spec.licence if self.is_full_size and self.spec.shares_licence(self.configs) else None
