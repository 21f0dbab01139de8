"""Define `Base`, which says what a base model is and where its files are."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.flow import FlowSpec
from nbtrain.core.families.small_files import Packing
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
class PartFile:
    """Weights that stand in for a part of a model: one file, or a folder of shards."""

    source: HubLocation | Link | None
    """None for a local one."""
    path: Path | None = None
    size: int = 0
    packing: Packing = field(default_factory=Packing)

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
    """The rank and alpha of one layer's adapter, its kind, and whether it is a DoRA."""

    rank: int
    alpha: float
    dora: bool = False
    kind: str = "lora"
    small: tuple[int, int] | None = None
    """For a LoKr, the rows and columns of its small matrix."""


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
    """A diffusers folder. Beside `single_file`, it supplies the tokenizers and any parts that the file lacks."""
    single_file: Path | None = None
    identity: str = ""
    """The Hub commit, or a fingerprint of the files."""
    encoders_identity: str = ""
    """An identity that is known before the denoiser's own file is, for the caches of text and latents."""
    notes: tuple[str, ...] = ()
    link: Link | None = None
    parts: dict[str, PartFile] = field(default_factory=dict)
    """Weights that take the place of the model's own, by part."""
    small_files: dict[str, PartFile] = field(default_factory=dict)
    """A preset's quantised files, which `with_files_for` adds to `parts`."""
    packings: dict[str, Packing] = field(default_factory=dict)
    """How the model's own files keep each part, where that is not in 16 bits."""
    file_size: int = 0
    """The bytes of a transformer's single file."""
    lender: HubLocation | None = None
    """The repo that gives a transformer's single file its configs, its tokenizers and its other parts."""
    is_distilled: bool = False
    training_adapter: PartFile | None = None
    """A frozen LoRA that is applied while another is trained."""
    terms: Terms = field(default_factory=dict)
    """The model's own licence, where it states one."""
    adapters: dict[str, LoraShape] = field(default_factory=dict)
    """The adapters of an existing LoRA, by layer name. They replace those that the job's settings would give."""
    reads_source: bool = False
    """Whether the model is given a source image with every picture, as in a job with pairs."""
    references: int = 0
    """The number of further sources, after the first."""

    @property
    def vae(self) -> PartFile | None:
        """Return the VAE that replaces the model's own, if there is one."""
        return self.parts.get("vae")

    @property
    def encoder_sees_sources(self) -> bool:
        """Return whether each caption is encoded together with its pair's sources."""
        return self.reads_source and self.spec.encoder_sees_sources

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
        """Return whether the model or any part of it comes from the Hub or from a link."""
        return bool(self.hub or self.link or self.lender or any(file.source for file in self.parts.values()))

    @property
    def downloads_denoiser_apart(self) -> bool:
        """Return whether the denoiser is a download of its own, so that the other parts can be used before it."""
        return self.hub is not None and not self.is_in_single_file(self.spec.denoiser)

    @property
    def revision(self) -> str | None:
        """Return the Hub revision or the Civitai version, or None if there is neither."""
        if self.hub:
            return self.hub.revision
        if self.link:
            return self.link.version
        return None

    def with_files_for(self, quantize: str) -> Base:
        """Return the model with the files that suit this value of `quantize`: a preset's small ones, unless "none"."""
        if quantize == "none":
            return replace(self, small_files={})
        return replace(self, parts=self.small_files | self.parts, small_files={})

    def is_in_single_file(self, part: str) -> bool:
        """Return whether the model is a single file that holds this part, whether or not it is downloaded."""
        spec = self.spec
        if not (self.single_file or self.link or (self.hub and self.hub.file)):
            return False
        if isinstance(spec, FlowSpec):
            return part == spec.denoiser or part in spec.parts_in_file
        return True

    @property
    def parts_in_folder(self) -> list[str]:
        """Return the parts whose weights come from the diffusers folder."""
        return [part for part in self.spec.weighted_parts if not (part in self.parts or self.is_in_single_file(part))]

    def path_of(self, part: str) -> Path:
        """Return the file or the folder that holds a part's weights, once the model is fetched."""
        if part in self.parts:
            path = self.parts[part].path
        elif self.is_in_single_file(part):
            path = self.single_file
        else:
            assert self.folder
            path = self.folder / part
        assert path
        return path

    def packing_of(self, part: str) -> Packing:
        """Return how a part's file keeps its matrices."""
        if part in self.parts:
            return self.parts[part].packing
        return self.packings.get(part, Packing())

    def tokenizer_folder(self, name: str) -> Path:
        """Return the folder of the tokenizer of that name, which some models keep with their text encoder."""
        assert self.folder
        if name in self.spec.optional_folders and not (self.folder / name).is_dir():
            return self.folder / "text_encoder"
        return self.folder / name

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
        return self.spec.size_multiple(self.configs)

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
