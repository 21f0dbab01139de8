"""A project's attempts: its runs, side by side as run, run-2 and so on. None is ever replaced."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.core.run_folder import RECORD
from nbtrain.data.check import epoch_length
from nbtrain.data.photos import Photo
from nbtrain.models.base import Base
from nbtrain.models.fetch import fetch
from nbtrain.runs import changes
from nbtrain.runs.record import Record
from nbtrain.runs.working_copies import open_history

_EARLIER_READING = (
    " It reads the photos as it did when it began. For a new attempt with them as shown, add reading=2 to the cell."
)
PhotosOf = Callable[[Job], tuple[list[Photo], dict[str, list[Photo]]]]
"""A job's photos, and its own class images."""


@dataclass(frozen=True)
class Attempt:
    output: Path
    record: Record
    step: int
    is_finished: bool


@dataclass(frozen=True)
class Outlook:
    """What training would do now."""

    output: Path
    text: str


def number_of(output: Path) -> int:
    return 1 if output == _first(output) else int(output.name.rpartition("-")[2])


def attempts_beside(output: Path) -> list[Path]:
    first = _first(output)
    with suppress(OSError):
        named = [path for path in first.parent.iterdir() if re.fullmatch(rf"{re.escape(first.name)}(-\d+)?", path.name)]
        return sorted((path for path in named if (path / RECORD).is_file()), key=number_of)
    return []


def read_attempts(output: Path) -> list[Attempt]:
    """Those with a saved step: the one at `output` first, and then the newest."""
    found = []
    for path in dict.fromkeys([output, *reversed(attempts_beside(output))]):
        with suppress(UserError, OSError):  # of a newer format, or not a name that a folder can have
            history = open_history(path)
            if history.record and history.step:
                found.append(Attempt(path, history.record, history.step, history.is_finished))
    return found


def outlook(job: Job, base: Base, photos_of: PhotosOf, attempts: list[Attempt]) -> Outlook:
    """Continue an attempt if the job can, and else start the next one."""
    output, reasons, length = Path(job.output), [], "epochs" if job.epochs else "steps"
    for attempt in attempts:
        continued, name = changes.with_earlier_rules(job, attempt.record), f"attempt {number_of(attempt.output)}"
        photos, class_images = photos_of(continued)
        continued = _as_it_would_go_on(continued, base, photos, attempt.record)
        marks = changes.photo_marks(photos, class_images)
        if not (found := _obstacles(attempt, continued, base, marks)):
            is_as_shown = continued.reading == job.reading or marks == changes.photo_marks(*photos_of(job))
            note = "" if is_as_shown else _EARLIER_READING
            if attempt.is_finished and attempt.step == continued.steps:
                return Outlook(attempt.output, f"{name.capitalize()} has finished. Raise {length} to train on.{note}")
            return Outlook(attempt.output, f"Train continues {name} from step {attempt.step}.{note}")
        more = f"; and {len(found) - 3} more" if len(found) > 3 else ""
        reasons.append(
            f"{name.capitalize()} is kept, and cannot go on with these changes: {'; '.join(found[:3])}{more}."
        )
    if attempts and attempts[0].output == output:
        later = (output.with_name(f"{_first(output).name}-{number}") for number in itertools.count(2))
        output = next(path for path in later if _is_free(path, attempts))
    return Outlook(output, " ".join([f"Train starts attempt {number_of(output)}.", *reasons[:1]]))


def _first(output: Path) -> Path:
    first = output.with_name(re.sub(r"(?<=.)-\d+$", "", output.name)) if output.name else output
    return first if first.name == "run" or os.path.isfile(first / RECORD) else output


def _is_free(path: Path, attempts: list[Attempt]) -> bool:
    is_an_empty_run = (path / RECORD).is_file() and all(attempt.output != path for attempt in attempts)
    return is_an_empty_run or not os.path.lexists(path)


def _as_it_would_go_on(job: Job, base: Base, photos: list[Photo], old: Record) -> Job:
    """With its defaults settled as training settles them. Captions are slow to check, and are left out."""
    job = job.replace(captions={}).in_steps(epoch_length([photo.repeats for photo in photos], job))
    given, job = job.given(), job.for_family(base.spec).for_photos(len(photos))
    with suppress(UserError):  # another file than the attempt's, which is an obstacle of its own
        job = changes.with_init_lora(job, base, old).job
    with suppress(UserError):  # they clash with a changed setting, which is an obstacle of its own
        job = job.replace(**changes.earlier_defaults(old, job, given, base.resolution))
    return job


def _obstacles(attempt: Attempt, job: Job, base: Base, marks: dict[str, str]) -> list[str]:
    old = attempt.record
    if changes.names_same_base(old, job) and old.job["revision"] == job.revision:
        base = replace(base, identity=old.base.identity)
    elif not (base.is_remote or (base.vae and base.vae.source)):
        base = fetch(base, job)  # a local model may only have moved
    return changes.obstacles(old, changes.described(job, base, marks, old), attempt.step)
