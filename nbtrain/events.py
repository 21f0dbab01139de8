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
    """A stage of a job. Logs and plans store these values, so they must never change."""

    STARTING = "starting"
    CHECKING_PHOTOS = "checking photos"
    CAPTIONING = "writing captions"
    MASKING = "finding the subject"
    AUDITING = "auditing the photos"
    PROFILING = "measuring this architecture"
    DOWNLOADING = "downloading the model"
    CHECKING_INSTALLATION = "checking the installation"
    ENCODING_TEXT = "encoding text"
    CLASS_IMAGES = "class images"
    ENCODING_PHOTOS = "encoding photos"
    LOADING = "loading the model"
    CHECKING_PRECISION = "comparing fp16 with fp32"
    TRYING_INT8 = "trying products in int8"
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
        """Return the stage in words that can follow "while", such as "making previews"."""
        if self in (Stage.CLASS_IMAGES, Stage.PREVIEWS):
            return f"making {self}"
        return str(self)


INTERLUDES = (Stage.PREVIEWS, Stage.SAVING)
"""The stages that come between training steps, and report no progress of their own."""


@dataclass(frozen=True)
class Event:
    """The base class of everything that an `on_event` callback receives."""

    def to_json(self) -> str:
        """Return the event as one line of JSON, with the name of its class under the key "event"."""
        return json.dumps({"event": type(self).__name__, **dataclasses.asdict(self)})

    @staticmethod
    def from_json(line: str | bytes) -> Event:
        """Return the event that `to_json` wrote as `line`."""
        fields = json.loads(line)
        classes = {kind.__name__: kind for kind in Event.__subclasses__()}
        kind = classes[fields.pop("event")]
        return kind(**fields)


Listener = Callable[[Event], object]


@dataclass(frozen=True)
class Progress(Event):
    """Sent when a `stage` begins and as it advances, with `done` of `total` items. `total` is 0 if none are counted."""

    stage: Stage
    done: int = 0
    total: int = 0

    def __post_init__(self) -> None:
        # JSON holds a stage as text. A stage that another program made up stays text.
        with suppress(ValueError):
            object.__setattr__(self, "stage", Stage(self.stage))


@dataclass(frozen=True)
class Notice(Event):
    """Sent with one line of `text` that the user should read."""

    text: str
    code: str = ""
    """A stable name for the kind of notice, or empty. The wording of `text` may change."""


@dataclass(frozen=True)
class Planned(Event):
    """Sent when a plan is chosen, with a one-line `summary` and the predicted peak of tensor memory in GiB."""

    summary: str
    peak_gib: float
    duration: str = ""
    """The expected time in words, which also say whether it is estimated or measured."""


@dataclass(frozen=True)
class ClassImages(Event):
    """Sent when the class images are ready, with the numbers `generated` and `reused`, and the `paths` of all."""

    generated: int
    reused: int
    paths: list[str]


@dataclass(frozen=True)
class Earlier(Event):
    """Sent with what a run had done before this call, up to `step` of `total`.

    `losses` and `validation` hold (step, loss) pairs, and `previews` holds (step, path) pairs.
    """

    step: int
    total: int
    losses: list[tuple[int, float]]
    validation: list[tuple[int, float]]
    previews: list[tuple[int, str]]


@dataclass(frozen=True)
class Started(Event):
    """Sent when training begins, in this many `processes`. `step` is 0, or the step that it resumes from.

    `exact` is False if the checkpoint lacks some of the training state, so the run differs from an uninterrupted one.
    """

    step: int
    processes: int
    exact: bool = True


@dataclass(frozen=True)
class Step(Event):
    """Sent after optimizer update `step` of `total`, with its `loss`, `learning_rate` and duration in `seconds`.

    `peak_gib` is the measured peak of tensor memory, or None where it is not measured.
    """

    step: int
    total: int
    loss: float
    learning_rate: float
    seconds: float
    peak_gib: float | None = None


@dataclass(frozen=True)
class LengthFixed(Event):
    """Sent when a job that was given `minutes` has timed its first steps, with the `steps` that it will do in all."""

    steps: int
    minutes: float


@dataclass(frozen=True)
class Validation(Event):
    """Sent with the validation `loss` at `step`."""

    step: int
    loss: float


@dataclass(frozen=True)
class Preview(Event):
    """Sent when the preview pictures of `step` have been saved at `paths`."""

    step: int
    paths: list[str]


@dataclass(frozen=True)
class Saved(Event):
    """Sent when the checkpoint of `step` has been written to `path`."""

    step: int
    path: str


@dataclass(frozen=True)
class Mirrored(Event):
    """Sent when the run has been copied to its output folder, up to `step`."""

    step: int


@dataclass(frozen=True)
class Recovered(Event):
    """Sent when a job continues after a failure, such as running out of memory. `text` says what changed."""

    text: str
    code: str = ""
    """A stable name for the failure, such as `memory` or `overflow`."""


@dataclass(frozen=True)
class Diverged(Event):
    """Sent when training has diverged. The weights after `sound_step`, the last valid step, are unusable."""

    sound_step: int


@dataclass(frozen=True)
class Exported(Event):
    """Sent when the weights of `step` have been exported to `path`, a file or a model folder."""

    step: int
    path: str


@dataclass(frozen=True)
class Sampled(Event):
    """Sent when the requested pictures have been saved at `paths`."""

    paths: list[str]
    held_gib: float = 0.0
    """GPU memory that the idle worker keeps."""


@dataclass(frozen=True)
class Captioned(Event):
    """Sent with a model's caption for the photo `file`, whose content has the hash `digest`.

    `text` does not have the trigger word in it yet.
    """

    file: str
    digest: str
    text: str


@dataclass(frozen=True)
class Diagnosis(Event):
    """Sent with the result of one check of the installation: its `name`, its `status` and the `detail` to show."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str


@dataclass(frozen=True)
class Failed(Event):
    """Sent when a job ends in an error, with a `message` for the user and any traceback in `details`.

    If `kind` is `feature`, `package` names the optional package that does not work.
    """

    kind: Literal["user", "memory", "library", "feature", "overflow", "killed", "crash"]
    """`library` is a cuDNN or cuBLAS error, which may be a lack of memory in disguise."""
    message: str
    details: str = ""
    package: str = ""
    code: str = ""
    """The `code` of the error, if it has one."""

    @property
    def cause(self) -> str:
        """Return the most exact stable name for the failure: its `code`, or else its `kind`."""
        return self.code or self.kind


@dataclass(frozen=True)
class Queue(Event):
    """Sent by `train_all` before each job and at the end. Each list has one entry for every job, in order."""

    names: list[str]
    states: list[Literal["waiting", "training", "finished", "stopped", "failed"]]
    errors: list[str]
    """The message of each job that failed, and "" for the others."""

    @property
    def is_over(self) -> bool:
        """Return whether the queue has ended, which is when no job is training."""
        return "training" not in self.states


@dataclass(frozen=True)
class Finished(Event):
    """Sent when the work ends without an error. `stopped` is True if the user stopped it early."""

    stopped: bool = False
