"""Define `Base`, which says what a base model is and where its files are."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import Config, FamilySpec, Layers, Terms


@dataclass(frozen=True)
class HubLocation:
    """A repo on the Hub, and optionally a revision and one file of it."""

    repo: str
    revision: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class Link:
    """A file on the web, outside the Hub."""

    url: str
    name: str
    sha256: str | None = None
    """The hash that the site or the link publishes."""
    size: int = 0
    validator: str | None = None
    """The ETag or Last-Modified header, which changes when the file does."""
    version: str | None = None
    page: str | None = None
    """The URL of the model's public page."""


@dataclass(frozen=True)
class Vae:
    """A VAE that replaces the model's own. `source` is None for a local one."""

    source: HubLocation | Link | None
    file: Path | None = None

    @property
    def pinned(self) -> str | None:
        """Return a link to the exact version that was fetched, or None if there is no such link."""
        source = self.source
        if source is None:
            return None
        if isinstance(source, HubLocation):
            return f"https://huggingface.co/{source.repo}/blob/{source.revision}/{quote(source.file or '')}"
        return source.page


@dataclass(frozen=True)
class LoraShape:
    """The rank and alpha of one layer's adapter, and whether it is a DoRA."""

    rank: int
    alpha: float
    dora: bool = False


@dataclass(frozen=True)
class Base:
    """The model that a job fine-tunes or samples from.

    `describe` fills in what can be known without the weights, and `fetch` adds the paths and `identity`.
    """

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
    """The adapters of an existing LoRA, by layer name. They replace those that the job's settings would give."""
    reads_source: bool = False
    """Whether the model is given a source image with every picture, as in a job with pairs."""

    @property
    def has_source_channels(self) -> bool:
        """Return whether the denoiser already has input channels for a source image, as InstructPix2Pix has."""
        return self.spec.has_source_channels(self.configs)

    @property
    def is_widened(self) -> bool:
        """Return whether input channels for the source image are added to the denoiser as it is loaded."""
        return self.reads_source and self.spec.source_as == "channels" and not self.has_source_channels

    @property
    def pipeline(self) -> str:
        """Return the name of the diffusers pipeline class that runs the model."""
        has_channels = self.is_widened or self.has_source_channels
        if has_channels and self.spec.source_pipeline:
            return self.spec.source_pipeline
        return self.spec.pipeline

    @property
    def layers(self) -> Layers:
        """Return the weight shape of every layer that a LoRA can adapt, by names such as `unet.conv_in`."""
        shapes = {}
        for part, layers in self.spec.layers(self.configs).items():
            for path, shape in layers.items():
                shapes[f"{part}.{path}"] = shape
        return shapes

    @property
    def is_remote(self) -> bool:
        """Return whether the model comes from the Hub or from a link."""
        return bool(self.hub or self.link)

    @property
    def revision(self) -> str | None:
        """Return the Hub revision or the Civitai version, or None if there is neither."""
        if self.hub:
            return self.hub.revision
        if self.link:
            return self.link.version
        return None

    def file_of(self, part: str) -> Path | None:
        """Return the single file that holds a part's weights, or None if they are in `folder`."""
        if self.vae and part == "vae":
            return self.vae.file
        return self.single_file

    def with_scheduler(self, **changes: object) -> Base:
        """Return a copy with some values of the scheduler's config changed."""
        return replace(self, configs=self.configs | {"scheduler": self.configs["scheduler"] | changes})

    @property
    def spec(self) -> FamilySpec:
        """Return the spec of the model's family."""
        return FAMILIES[self.family]

    @property
    def prediction_type(self) -> str:
        """Return what the denoiser predicts, such as "epsilon", "v_prediction" or "flow"."""
        return self.spec.prediction_type(self.configs)

    @property
    def pixels_per_latent(self) -> int:
        """Return the factor by which the VAE shrinks each side of an image."""
        return self.spec.pixels_per_latent(self.configs)

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        """Return the channels, height and width of the latents of an image of this size."""
        scale = self.pixels_per_latent
        return self.spec.latent_channels(self.configs), height // scale, width // scale

    @property
    def size_multiple(self) -> int:
        """Return the number of pixels that an image's width and height must be a multiple of."""
        return max(8, self.pixels_per_latent * self.spec.patch)

    def token_length(self, encoder: str) -> int:
        """Return the number of tokens that a text encoder reads at once."""
        return self.spec.token_length(self.configs, encoder)

    @property
    def resolution(self) -> int:
        """Return the model's native resolution, in pixels."""
        return self.spec.resolution(self.configs)

    @property
    def is_full_size(self) -> bool:
        """Return whether the model is of its family's real size, unlike the practice model and tiny test models."""
        return self.spec.is_full_size(self.configs)

    @property
    def takes_negative_prompt(self) -> bool:
        """Return whether sampling can use a negative prompt."""
        return self.spec.takes_negative_prompt(self.configs)
