"""What the supervisor sends to a worker, and the line on which the worker answers. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.data.photos import Photo
from nbtrain.job import Job
from nbtrain.launch.events import Listener
from nbtrain.memory.setup import Setup
from nbtrain.models.base import Base


@dataclass(frozen=True)
class Task:
    function: str
    """As module:name. It is called with a `Line` and then `arguments`."""
    arguments: tuple[Any, ...] = ()
    processes: int = 1
    device: str = "auto"
    unneeded: tuple[str, ...] = ()
    """Packages that the worker hides, since other libraries would spend time importing them."""


@dataclass(frozen=True)
class Line:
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
