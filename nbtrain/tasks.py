"""All that kernel and worker share: typed requests, and the channel on which the worker answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import refuse_tokens
from nbtrain.data import pairing
from nbtrain.data.captions.subject_prompts import subject_prompts
from nbtrain.data.photos import Photo
from nbtrain.events import Failed, Listener
from nbtrain.loras.stacks import Stack
from nbtrain.models.base import Base
from nbtrain.planning.setup import Setup
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.history import History
from nbtrain.runs.record import Record
from nbtrain.settings.job import Concept, Job
from nbtrain.settings.limits import MOST_CAPTION_CHARACTERS
from nbtrain.settings.methods import Layout
from nbtrain.settings.preview_prompts import PreviewPrompt
from nbtrain.settings.preview_spacing import PREVIEWED_PAIRS
from nbtrain.settings.samplers import SamplerName
from nbtrain.settings.validation import explain

Side = Annotated[int, Field(ge=16, le=4096, multiple_of=8)]
STOP = "stop"
"""Sent in place of a request, to stop the current one cleanly."""


@dataclass(frozen=True)
class Channel:
    """The worker's link to the kernel: `emit` sends an event, and `stop_requested` says whether to stop."""

    emit: Listener
    stop_requested: Callable[[], bool] = lambda: False
    broken: dict[str, str] = field(default_factory=dict)
    """Optional packages that failed to import, and why."""


class Stopped(Exception):
    """Raised in the worker after the user has asked to stop, once everything worth keeping is saved."""


def killed() -> Failed:
    """Return the event that reports a worker which the operating system killed."""
    return Failed(
        "killed",
        "The system killed the worker, most likely because RAM (not GPU memory) ran out. "
        "Close other notebooks and programs, or choose a smaller model, and run the job again to continue.",
    )


class SampleOrder(BaseModel):
    """The validated settings for sampling `count` pictures of one prompt."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True)

    prompt: str = Field(max_length=MOST_CAPTION_CHARACTERS)
    count: int = Field(ge=1, le=1000)
    seed: int = Field(ge=0, lt=2**63)
    step: int
    """0 for the base model."""
    strength: float
    negative_prompt: str | None = Field(max_length=MOST_CAPTION_CHARACTERS)
    width: Side
    height: Side
    steps: int = Field(ge=1, le=999)
    guidance: float = Field(ge=0)
    further_loras: str | None = None
    """The names and strengths of other LoRAs that are applied, to record in the PNG files."""
    source: Image.Image | None = Field(default=None, exclude=True)
    """The picture to start from, already scaled to `width` and `height`."""
    references: tuple[Image.Image, ...] = Field(default=(), exclude=True)
    """The further sources, each already scaled to the size at which the model sees it."""
    source_guidance: float | None = Field(default=None, ge=1)
    sampler: SamplerName
    image: Image.Image | None = Field(default=None, exclude=True)
    """For picture to picture, the picture to add noise to, already scaled to `width` and `height`."""
    hires: float | None = Field(default=None, gt=1, le=4)
    """The factor by which a second pass enlarges the pictures."""
    denoise: float | None = Field(default=None, gt=0, le=1)
    """The share of the steps that picture to picture and a second pass take."""
    size_multiple: int = Field(default=8, exclude=True)
    base_identity: str | None = None
    """Which base model draws the pictures, to record in the PNG files."""
    is_typed: bool = Field(default=True, exclude=True)
    """False if the prompt is a caption, in which brackets are no weights."""
    remark: str = Field(default="", exclude=True)
    """A notice for the user if nbtrain chose the size."""

    @property
    def sources(self) -> list[Image.Image]:
        """Return all sources, in order."""
        if self.source is None:
            return []
        return [self.source, *self.references]

    @property
    def final_size(self) -> tuple[int, int]:
        """Return the pictures' width and height after any second pass."""
        if not self.hires:
            return self.width, self.height
        multiple = self.size_multiple
        return round(self.width * self.hires / multiple) * multiple, round(
            self.height * self.hires / multiple
        ) * multiple

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        """Return an order with these settings, or raise a `UserError` that names the invalid ones."""
        refuse_tokens(settings)
        try:
            return cls(**settings)
        except ValidationError as error:
            raise UserError(explain(error, cls, Concept)) from None


@dataclass(frozen=True)
class _Request:
    setup: Setup

    @property
    def unneeded(self) -> tuple[str, ...]:
        """Return the packages that the worker hides, because other libraries would spend time importing them."""
        return ("peft",)


@dataclass(frozen=True)
class ModelRequest(_Request):
    """A request that needs a base model."""

    job: Job
    base: Base


@dataclass(frozen=True)
class JobRequest(ModelRequest):
    """A request that carries a checked and planned job, with its photos and the user's class images by prompt."""

    photos: list[Photo]
    own_class_images: dict[str, list[Photo]]

    @property
    def unneeded(self) -> tuple[str, ...]:
        """Return the packages to hide, including bitsandbytes unless the setup uses it."""
        if self.setup.needs_bitsandbytes:
            return super().unneeded
        return (*super().unneeded, "bitsandbytes")

    @property
    def class_prompts(self) -> list[str]:
        """Return the distinct class prompts of the job's concepts."""
        return list(self.own_class_images)

    @property
    def trained_photos(self) -> list[Photo]:
        """Return the photos without the held-out pairs and their duplicates, or all of them if none would be left."""
        held_out = {photo.digest for photo in pairing.held_out(self.job, self.photos)}
        return [photo for photo in self.photos if photo.digest not in held_out] or self.photos

    @property
    def validation_photos(self) -> list[Photo]:
        """Return the photos that the validation loss is computed on."""
        if self.job.objective.has_right_answers:
            return pairing.shown_pairs(self.job, self.photos)
        return self.photos

    @property
    def preview_prompts(self) -> list[PreviewPrompt]:
        """Return the prompts of the previews. With pairs, each goes with one of `validation_photos`, in turn."""
        if not self.job.preview_every:
            return []
        if self.job.preview_prompts:
            return [PreviewPrompt.parse(line) for line in self.job.preview_prompts]
        if self.job.objective.has_right_answers:
            texts = [pair.caption for pair in self.validation_photos[:PREVIEWED_PAIRS]]
        else:
            texts = subject_prompts(self.job) or [self.photos[0].caption]
        return [PreviewPrompt(text, is_typed=False) for text in texts]


@dataclass(frozen=True)
class Deadline:
    """When a job that was given these `minutes` should end."""

    minutes: float
    time: float
    """In seconds since 1970."""


@dataclass(frozen=True)
class Train(JobRequest):
    """Go through all of the job's stages, from the newest checkpoint in `record`'s history."""

    record: Record
    folder: Path
    """Where the worker writes: the run's folder, or its working copy when the run is mirrored."""
    copies: list[Path]
    """Every folder that may hold a checkpoint."""
    deadline: Deadline | None = None
    """If this is set, the job's `steps` are only a guess, and the worker fixes them once it has timed some."""

    def history(self) -> History:
        """Return the run's history, read from all of its copies."""
        return History(self.copies, record=self.record)


class Encode(JobRequest):
    """Only fill the caches of text and latents. The model need not have its denoiser yet."""


class MakeClassImages(JobRequest):
    """Only fill the cache of class images."""


@dataclass(frozen=True)
class Export(ModelRequest):
    """Export the weights of a run's `checkpoint` in the given `layout`."""

    run: Path
    record: Record
    checkpoint: Checkpoint
    layout: Layout


@dataclass(frozen=True)
class Sample(ModelRequest):
    """Generate pictures into `folder`, under names that begin with `name`."""

    loras: Stack
    order: SampleOrder
    folder: Path
    name: str
    segment_id: str = ""


@dataclass(frozen=True)
class Embed(ModelRequest):
    """Generate the orders' pictures, and save embeddings and thumbnails of them and then of `photos` in `file`."""

    loras: Stack
    orders: list[SampleOrder]
    photos: list[Image.Image]
    dino: Path
    file: Path


@dataclass(frozen=True)
class WriteCaptions(_Request):
    """Caption the photos with the image-text model or tagger in `model`."""

    job: Job
    photos: list[tuple[Photo, str]]
    """Each with the class of its subject, if that is known."""
    model: Path
    is_tagger: bool


@dataclass(frozen=True)
class FindMasks(_Request):
    """Put a mask for each photo into the cache."""

    job: Job
    photos: list[Photo]
    dino: Path


@dataclass(frozen=True)
class MeasurePhotos(_Request):
    """Put the audit's measures of each photo into the cache."""

    job: Job
    photos: list[Photo]
    dino: Path


class FitProfile(ModelRequest):
    """Trace an architecture that ships with no profile, in the setup's precision."""


@dataclass(frozen=True)
class CheckInstallation(_Request):
    """Run the doctor's checks that need torch, including those of the `installed` optional packages."""

    installed: list[str]


@dataclass(frozen=True)
class TimeStep(ModelRequest):
    """Measure the job's step on random weights, beside the predicted peak and plain peft."""

    predicted_gib: float

    @property
    def unneeded(self) -> tuple[str, ...]:
        """Hide no package, because the comparison needs peft."""
        return ()


Request = (
    Train
    | Encode
    | MakeClassImages
    | Export
    | Sample
    | Embed
    | WriteCaptions
    | FindMasks
    | MeasurePhotos
    | FitProfile
    | CheckInstallation
    | TimeStep
)
