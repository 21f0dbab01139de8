"""What a job reports while it runs. Pass `on_event` to `train` to receive these."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


class Stage(StrEnum):
    """What a job is busy with. Each equals its value, which logs and plans store, so a value never changes."""

    STARTING = "starting"
    CHECKING_PHOTOS = "checking photos"
    CAPTIONING = "writing captions"
    MASKING = "finding the subject"
    PROFILING = "measuring this architecture"
    DOWNLOADING = "downloading the model"
    CHECKING_INSTALLATION = "checking the installation"
    ENCODING_TEXT = "encoding text"
    CLASS_IMAGES = "class images"
    ENCODING_PHOTOS = "encoding photos"
    LOADING = "loading the model"
    CHECKING_PRECISION = "comparing fp16 with fp32"
    TRAINING = "training"
    PREVIEWS = "previews"
    SAVING = "saving"
    EXPORTING = "exporting"
    MIRRORING = "copying to the output folder"
    SAMPLING = "sampling"
    COMPARING = "comparing"
    SCORING = "scoring"
    TIMING = "timing a full-size step"

    @property
    def activity(self) -> str:
        """Words that can follow "while"."""
        return f"making {self}" if self in (Stage.CLASS_IMAGES, Stage.PREVIEWS) else str(self)


INTERLUDES = (Stage.PREVIEWS, Stage.SAVING)
"""They come between training steps, and have no progress of their own."""


@dataclass(frozen=True)
class Event:
    def to_json(self) -> str:
        return json.dumps({"event": type(self).__name__, **dataclasses.asdict(self)})

    @staticmethod
    def from_json(line: str | bytes) -> Event:
        fields = json.loads(line)
        return {kind.__name__: kind for kind in Event.__subclasses__()}[fields.pop("event")](**fields)


Listener = Callable[[Event], object]


@dataclass(frozen=True)
class Progress(Event):
    """Sent when a stage begins, and as it goes on. `total` is 0 where there is nothing to count."""

    stage: Stage
    done: int = 0
    total: int = 0

    def __post_init__(self) -> None:
        # JSON gives text. So may a program that reports stages of its own.
        with suppress(ValueError):
            object.__setattr__(self, "stage", Stage(self.stage))


@dataclass(frozen=True)
class Notice(Event):
    """One line that the user should read."""

    text: str


@dataclass(frozen=True)
class Planned(Event):
    summary: str
    peak_gib: float
    duration: str = ""
    """In words, which say whether it is an estimate."""


@dataclass(frozen=True)
class ClassImages(Event):
    generated: int
    reused: int
    paths: list[str]


@dataclass(frozen=True)
class Earlier(Event):
    """What the run had done before this call: losses and previews as [step, value] pairs, up to `step`."""

    step: int
    total: int
    losses: list[tuple[int, float]]
    validation: list[tuple[int, float]]
    previews: list[tuple[int, str]]


@dataclass(frozen=True)
class Started(Event):
    """Training begins, at `step` if it was resumed."""

    step: int
    processes: int
    exact: bool = True


@dataclass(frozen=True)
class Step(Event):
    step: int
    total: int
    loss: float
    learning_rate: float
    seconds: float
    peak_gib: float | None = None


@dataclass(frozen=True)
class Validation(Event):
    step: int
    loss: float


@dataclass(frozen=True)
class Preview(Event):
    step: int
    paths: list[str]


@dataclass(frozen=True)
class Saved(Event):
    step: int
    path: str


@dataclass(frozen=True)
class Mirrored(Event):
    step: int


@dataclass(frozen=True)
class Recovered(Event):
    text: str


@dataclass(frozen=True)
class Diverged(Event):
    """Training has left the finite numbers, and the weights after `sound_step` are of no use."""

    sound_step: int


@dataclass(frozen=True)
class Exported(Event):
    step: int
    path: str


@dataclass(frozen=True)
class Sampled(Event):
    paths: list[str]
    held_gib: float = 0.0
    """GPU memory that the idle worker keeps."""


@dataclass(frozen=True)
class Captioned(Event):
    """What a model says of one photo, before the trigger word is put in."""

    file: str
    digest: str
    text: str


@dataclass(frozen=True)
class Diagnosis(Event):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str


@dataclass(frozen=True)
class Failed(Event):
    kind: Literal["user", "memory", "library", "feature", "overflow", "killed", "crash"]
    """`library` is a cuDNN or cuBLAS error, which may be a lack of memory in disguise."""
    message: str
    details: str = ""
    package: str = ""


@dataclass(frozen=True)
class Queue(Event):
    """Sent by `train_all` before each job and at the end, with all of its jobs."""

    names: list[str]
    states: list[Literal["waiting", "training", "finished", "stopped", "failed"]]
    errors: list[str]
    """Empty, but for a job that failed."""

    @property
    def is_over(self) -> bool:
        return "training" not in self.states


@dataclass(frozen=True)
class Finished(Event):
    stopped: bool = False
