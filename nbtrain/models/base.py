"""`Base`: what a base model is, and where its files are."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import Config, FamilySpec, Layers, Terms


@dataclass(frozen=True)
class HubLocation:
    repo: str
    revision: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class Link:
    """A file on the web, outside the Hub."""

    url: str
    name: str
    sha256: str | None = None
    """As it is published."""
    size: int = 0
    validator: str | None = None
    """The server's mark for this very content: an ETag or a date."""
    version: str | None = None
    page: str | None = None
    """Where anyone can read about it."""


@dataclass(frozen=True)
class Vae:
    """One that takes the place of the model's own."""

    source: HubLocation | Link | None
    file: Path | None = None

    @property
    def pinned(self) -> str | None:
        """A link to this very version, once it is fetched."""
        if isinstance(self.source, HubLocation):
            return (
                f"https://huggingface.co/{self.source.repo}/blob/{self.source.revision}/{quote(self.source.file or '')}"
            )
        return self.source.page if self.source else None


@dataclass(frozen=True)
class LoraShape:
    rank: int
    alpha: float
    dora: bool = False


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
    link: Link | None = None
    vae: Vae | None = None
    terms: Terms = field(default_factory=dict)
    """The model's own licence, where it states one."""
    adapters: dict[str, LoraShape] = field(default_factory=dict)
    """By part and path: those of a LoRA that is put on the model, in place of the ones that the job would give it."""
    reads_source: bool = False
    """It is given a source with every picture."""

    @property
    def has_source_channels(self) -> bool:
        return self.spec.has_source_channels(self.configs)

    @property
    def is_widened(self) -> bool:
        """It gets channels for the source as it is loaded."""
        return self.reads_source and self.spec.source_as == "channels" and not self.has_source_channels

    @property
    def pipeline(self) -> str:
        """The stock one that runs it."""
        has_channels = self.is_widened or self.has_source_channels
        return (has_channels and self.spec.source_pipeline) or self.spec.pipeline

    @property
    def layers(self) -> Layers:
        """All that a LoRA can adapt, by part and path."""
        parts = self.spec.layers(self.configs)
        return {f"{part}.{path}": shape for part, layers in parts.items() for path, shape in layers.items()}

    @property
    def is_remote(self) -> bool:
        return bool(self.hub or self.link)

    @property
    def revision(self) -> str | None:
        return self.hub.revision if self.hub else self.link.version if self.link else None

    def file_of(self, part: str) -> Path | None:
        """The single file that holds a part's weights, unless they are in `folder`."""
        return self.vae.file if self.vae and part == "vae" else self.single_file

    def with_scheduler(self, **changes: object) -> Base:
        return replace(self, configs=self.configs | {"scheduler": self.configs["scheduler"] | changes})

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
        return self.spec.is_full_size(self.configs)

    @property
    def takes_negative_prompt(self) -> bool:
        return self.spec.takes_negative_prompt(self.configs)
