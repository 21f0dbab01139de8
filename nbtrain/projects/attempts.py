"""A project's attempts: its runs, side by side as run, run-2 and so on. None is ever replaced."""

from __future__ import annotations

import itertools
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.core.run_folder import RECORD
from nbtrain.models.fetch import fetch
from nbtrain.resolving.earlier_run import EarlierRun
from nbtrain.resolving.resolved import Resolved
from nbtrain.resolving.resolver import Resolver
from nbtrain.runs import changes
from nbtrain.runs.record import Record
from nbtrain.runs.working_copies import open_history


@dataclass(frozen=True)
class Attempt:
    output: Path
    record: Record
    step: int
    is_finished: bool


@dataclass(frozen=True)
class Outlook:
    """What training would do now."""

    resolved: Resolved
    """With the attempt that it would train as its output."""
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


def outlook(job: Job, attempts: list[Attempt], resolver: Resolver) -> Outlook:
    """Continue an attempt if the job can, and else start the next one. Raises `UserError` for a wrong setting."""
    reasons = []
    for attempt in attempts:
        name = f"attempt {number_of(attempt.output)}"
        try:
            continued = resolver.resolve(_at(job, attempt.output), EarlierRun(attempt.record, attempt.step))
            obstacles = _obstacles(attempt, continued)
        except UserError as error:
            obstacles = [str(error)]
        if not obstacles and attempt.is_finished and attempt.step == continued.job.steps:
            length = "epochs" if job.epochs else "steps"
            return Outlook(continued, f"{name.capitalize()} has finished. Raise {length} to train on.")
        if not obstacles:
            return Outlook(continued, f"Train continues {name} from step {attempt.step}.")
        changed = "; ".join(obstacles[:3])
        if len(obstacles) > 3:
            changed += f"; and {len(obstacles) - 3} more"
        reasons.append(f"{name.capitalize()} is kept, and cannot go on with these changes: {changed}.")

    output = Path(job.output)
    if attempts and attempts[0].output == output:
        later = (output.with_name(f"{_first(output).name}-{number}") for number in itertools.count(2))
        output = next(path for path in later if _is_free(path, attempts))
    fresh = resolver.resolve(_at(job, output), EarlierRun())
    return Outlook(fresh, " ".join([f"Train starts attempt {number_of(output)}.", *reasons[:1]]))


def _at(job: Job, output: Path) -> Job:
    return job.model_copy(update={"output": str(output)})


def _first(output: Path) -> Path:
    first = output.with_name(re.sub(r"(?<=.)-\d+$", "", output.name)) if output.name else output
    return first if first.name == "run" or os.path.isfile(first / RECORD) else output


def _is_free(path: Path, attempts: list[Attempt]) -> bool:
    is_an_empty_run = (path / RECORD).is_file() and all(attempt.output != path for attempt in attempts)
    return is_an_empty_run or not os.path.lexists(path)


def _obstacles(attempt: Attempt, resolved: Resolved) -> list[str]:
    old, job, base = attempt.record, resolved.job, resolved.base
    if changes.names_same_base(old, job) and old.job["revision"] == job.revision:
        base = replace(base, identity=old.base.identity)
    elif not (base.is_remote or (base.vae and base.vae.source)):
        base = fetch(base, job)  # a local model may only have moved
    marks = changes.photo_marks(resolved.data.photos, resolved.data.class_images)
    # Captions are slow to copy, and are part of the marks.
    without_captions = job.model_copy(update={"captions": {}})
    return changes.obstacles(old, changes.described(without_captions, base, marks, old), attempt.step)
