"""A project's attempts: its runs, side by side as run, run-2 and so on. None is ever replaced."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.run_folder import FORM, RECORD
from nbtrain.core.text import short_names
from nbtrain.mirroring.working_copies import open_history
from nbtrain.models.fetch import fetch
from nbtrain.resolving import changes
from nbtrain.resolving.earlier_run import EarlierRun
from nbtrain.resolving.resolved import Resolved
from nbtrain.resolving.resolver import Resolver
from nbtrain.runs.record import Record
from nbtrain.settings.conflicts import LENGTHS
from nbtrain.settings.job import Job

_NUMBER = re.compile(r"(?<=.)-\d+$")  # the "-2" of "run-2"
_MOST_CHANGES_NAMED = 3


@dataclass(frozen=True)
class Attempt:
    """One of a project's runs that has a saved step."""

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
    choices: dict[Path, str] = field(default_factory=dict)
    """The attempts that the job could train, a new one last, each with a label."""


def name_of(output: Path) -> str:
    """Return what an attempt is called on screen."""
    return f"attempt {number_of(output)}"


def names_of(outputs: Sequence[Path]) -> list[str]:
    """Return what to call each of several runs: attempts of one project by their numbers, and others by their paths."""
    parents = {output.parent for output in outputs}
    are_attempts = all(_first(output).name == "run" for output in outputs)
    if len(parents) == 1 and are_attempts and os.path.isfile(parents.pop() / FORM):
        return [name_of(output) for output in outputs]
    return short_names(outputs)


def number_of(output: Path) -> int:
    """Return 1 for the folder `run`, 2 for `run-2`, and so on."""
    if output == _first(output):
        return 1
    return int(output.name.rpartition("-")[2])


def attempts_beside(output: Path) -> list[Path]:
    """Return the folders of all attempts of the project that `output` belongs to, oldest first."""
    first = _first(output)
    with suppress(OSError):
        named = [path for path in first.parent.iterdir() if first.name in (path.name, _NUMBER.sub("", path.name))]
        return sorted((path for path in named if (path / RECORD).is_file()), key=number_of)
    return []


def read_attempts(output: Path) -> list[Attempt]:
    """Return the attempts that have a saved step: the one at `output` first, and then the newest."""
    found = []
    for path in dict.fromkeys([output, *reversed(attempts_beside(output))]):
        with suppress(UserError, OSError):  # of a newer format, or not a name that a folder can have
            history = open_history(path)
            if history.record and history.step:
                found.append(Attempt(path, history.record, history.step, history.is_finished))
    return found


@dataclass(frozen=True)
class _Fit:
    """How a job would go on from an attempt."""

    attempt: Attempt
    resolved: Resolved | None
    obstacles: list[str]
    adjustments: list[str]
    """The settings that would change for the steps to come."""

    @property
    def name(self) -> str:
        return name_of(self.attempt.output)

    @property
    def changes_length(self) -> bool:
        return self.resolved is not None and self.resolved.job.steps != self.attempt.record.job["steps"]


def outlook(job: Job, attempts: list[Attempt], resolver: Resolver, chosen: Path | None = None) -> Outlook:
    """Say which attempt the job trains. Raises `UserError` for a wrong setting.

    That is the `chosen` one, or else one that has the job's very settings, one that can take them on, or a new one.
    """
    fits = [_fit(job, attempt, resolver) for attempt in attempts]
    possible = [fit for fit in fits if not fit.obstacles]
    new = _new_output(Path(job.output), attempts)

    by_number = sorted(possible, key=lambda fit: number_of(fit.attempt.output))
    choices = {fit.attempt.output: _label(fit) for fit in by_number}
    choices[new] = f"a new attempt, {name_of(new)}"

    if possible and chosen != new:
        best = min(possible, key=lambda fit: (fit.attempt.output != chosen, bool(fit.adjustments), fit.changes_length))
        assert best.resolved
        return Outlook(best.resolved, _about_continuing(best, job), choices)

    text = f"Train starts {name_of(new)}."
    if fits and fits[0].obstacles:
        text += f" {fits[0].name.capitalize()} is kept, and cannot go on with these changes: {_few(fits[0].obstacles)}."
    return Outlook(resolver.resolve(_at(job, new), EarlierRun()), text, choices)


def output_for_variation(job: Job, attempts: list[Attempt], resolver: Resolver, taken: Collection[Path]) -> Path:
    """Return the attempt that has the job's very settings, or else a new one that is not `taken`."""
    for attempt in attempts:
        fit = _fit(job, attempt, resolver)
        if not fit.obstacles and not fit.adjustments and attempt.output not in taken:
            return attempt.output
    return _new_output(Path(job.output), attempts, taken)


def unused_output(output: Path) -> Path:
    """Return the folder for a new attempt beside the run in `output`."""
    return _new_output(output, read_attempts(output), taken=[output])


def _fit(job: Job, attempt: Attempt, resolver: Resolver) -> _Fit:
    try:
        resolved = resolver.resolve(_at(job, attempt.output), EarlierRun(attempt.record, attempt.step))
        record = _described(attempt, resolved)
    except UserError as error:
        return _Fit(attempt, None, [str(error)], [])
    obstacles = changes.obstacles(attempt.record, record, attempt.step)
    return _Fit(attempt, resolved, obstacles, changes.adjustments(attempt.record, record))


def _label(fit: _Fit) -> str:
    label = f"{fit.name}, from step {fit.attempt.step}"
    if fit.adjustments:
        label += ", with other settings"
    return label


def _about_continuing(fit: _Fit, job: Job) -> str:
    assert fit.resolved
    if fit.attempt.is_finished and fit.attempt.step == fit.resolved.job.steps:
        length = next((name for name in LENGTHS if name in job.given()), "steps")
        return f"{fit.name.capitalize()} has finished. Raise {length} to train on."
    text = f"Train continues {fit.name} from step {fit.attempt.step}"
    if fit.adjustments:
        text += f", with these changes: {_few(fit.adjustments)}"
    return f"{text}."


def _few(lines: list[str]) -> str:
    named = lines[:_MOST_CHANGES_NAMED]
    if len(lines) > len(named):
        named.append(f"and {len(lines) - len(named)} more")
    return "; ".join(named)


def _new_output(output: Path, attempts: list[Attempt], taken: Collection[Path] = ()) -> Path:
    if output not in taken and all(attempt.output != output for attempt in attempts):
        return output
    later = (output.with_name(f"{_first(output).name}-{number}") for number in itertools.count(2))
    return next(path for path in later if path not in taken and _is_free(path, attempts))


def _at(job: Job, output: Path) -> Job:
    return job.model_copy(update={"output": str(output)})


def _first(output: Path) -> Path:
    """Return the first attempt's folder. A name such as `dog-2024` is its own, unless `dog` is a run."""
    if not output.name:
        return output
    first = output.with_name(_NUMBER.sub("", output.name))
    if first.name == "run" or os.path.isfile(first / RECORD):
        return first
    return output


def _is_free(path: Path, attempts: list[Attempt]) -> bool:
    """Return whether a new attempt may use the folder: it is absent, or a run without a saved step."""
    is_an_empty_run = (path / RECORD).is_file() and all(attempt.output != path for attempt in attempts)
    return is_an_empty_run or not os.path.lexists(path)


def _described(attempt: Attempt, resolved: Resolved) -> Record:
    """Return the record that the attempt would have after this job."""
    old = attempt.record
    job = resolved.job
    base = resolved.base
    if changes.names_same_base(old, job) and old.job["revision"] == job.revision:
        base = replace(base, identity=old.base.identity)
    elif not base.is_remote:
        base = fetch(base, job)  # a local model may only have moved
    marks = changes.photo_fingerprints(resolved.data.photos, resolved.data.class_images)
    # Captions are slow to copy, and are part of the marks.
    without_captions = job.model_copy(update={"captions": {}})
    return changes.described(without_captions, base, marks, old)
