"""What the supervisor sends to a worker, and the line on which the worker answers. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nbtrain.core.errors import UserError
from nbtrain.core.job import Concept, Job
from nbtrain.core.validation import explain
from nbtrain.data.photos import Photo
from nbtrain.events import Failed, Listener
from nbtrain.models.base import Base
from nbtrain.planning.setup import Setup


@dataclass(frozen=True)
class Task:
    function: str
    """As module:name. It is called with a `Channel` and then `arguments`."""
    arguments: tuple[Any, ...] = ()
    processes: int = 1
    device: str = "auto"
    unneeded: tuple[str, ...] = ()
    """Packages that the worker hides, since other libraries would spend time importing them."""


@dataclass(frozen=True)
class Channel:
    emit: Listener
    stop_requested: Callable[[], bool] = lambda: False
    broken: dict[str, str] = field(default_factory=dict)
    """Optional packages that failed to import, and why."""


class Stopped(Exception):
    """The user asked to stop, and everything worth keeping is saved."""


@dataclass(frozen=True)
class Assignment:
    """A checked and planned job."""

    job: Job
    base: Base
    setup: Setup
    photos: list[Photo]
    own_class_images: dict[str, list[Photo]]
    folder: Path
    """Where the worker writes: the run's folder, or its working copy when the run is mirrored."""
    mirror: Path | None = None

    @property
    def class_prompts(self) -> list[str]:
        return list(self.own_class_images)

    @property
    def preview_prompts(self) -> list[str]:
        if not self.job.preview_every:
            return []
        own = [concept.prompt for concept in self.job.all_concepts if concept.prompt]
        return list(self.job.preview_prompts) or own or [self.photos[0].caption]


def killed() -> Failed:
    return Failed(
        "killed",
        "The system killed the worker, most likely because RAM (not GPU memory) ran out. "
        "Close other notebooks and programs, or choose a smaller model, and run the job again to continue.",
    )


Side = Annotated[int, Field(ge=16, le=4096, multiple_of=8)]


class SampleOrder(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    prompt: str
    count: int = Field(ge=1, le=1000)
    seed: int = Field(ge=0, lt=2**63)
    step: int
    """0 for the base model."""
    strength: float
    negative_prompt: str | None
    width: Side
    height: Side
    steps: int = Field(ge=1, le=999)
    guidance: float = Field(ge=0)

    @classmethod
    def checked(cls, **settings: Any) -> Self:
        try:
            return cls(**settings)
        except ValidationError as error:
            raise UserError(explain(error, cls, Concept)) from None


@dataclass(frozen=True)
class Errand:
    """What every task about a finished run is told."""

    job: Job
    base: Base
    setup: Setup
    run: Path
