"""`train_all`, from the kernel's side: check every job, and then train one after another."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import NbtrainError, UserError, listing
from nbtrain.core.text import counted, html_table
from nbtrain.kernel import process, training
from nbtrain.kernel.preflight import Preflight
from nbtrain.kernel.run import Run
from nbtrain.projects.attempts import names_of
from nbtrain.settings.job import Job

Loader = Callable[[], Job]


@dataclass
class _Place:
    """One job of the queue."""

    output: Path
    """Its run's folder, or for a job that could not be read, whatever it was given as."""
    job: Job | None = None
    state: Any = "waiting"
    error: Exception | None = None
    run: Run | None = None

    def fail(self, error: Exception) -> None:
        self.state = "failed"
        self.error = error.with_traceback(None)


class Runs(list[Run]):
    """The runs of the jobs that finished or were stopped, in order. `failures` has the others' errors, by output."""

    def __init__(self, places: Sequence[_Place]) -> None:
        super().__init__()
        self._places = places

    @property
    def jobs(self) -> list[Job]:
        return [place.job for place in self._places if place.job]

    @property
    def states(self) -> list[Any]:
        return [place.state for place in self._places]

    @property
    def failures(self) -> dict[Path, Exception]:
        return {place.output: place.error for place in self._places if place.error}

    @property
    def finished(self) -> bool:
        return set(self.states) == {"finished"}

    def as_event(self) -> events.Queue:
        names = names_of([place.output for place in self._places])
        return events.Queue(names, self.states, [str(place.error or "") for place in self._places])

    def to_json(self) -> list[dict[str, Any]]:
        """One object for each job. Those that have no run have its keys all the same."""
        no_run = dict.fromkeys(["weights", "step", "resumed_from", "exact", "processes", "class_images"])
        objects = []
        for place in self._places:
            about = place.run.to_json() if place.run else no_run | {"run": str(place.output), "finished": False}
            objects.append(about | {"state": place.state, "error": str(place.error or "") or None})
        return objects

    def __repr__(self) -> str:
        return "\n".join(": ".join(filter(None, row)) for row in self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows(), "left")

    def _rows(self) -> list[list[str]]:
        names = self.as_event().names
        return [
            [name, one["state"], one["error"] or one["weights"] or ""]
            for name, one in zip(names, self.to_json(), strict=True)
        ]


def train_all(loaders: Sequence[tuple[Path, Loader]], listener: events.Listener) -> Runs:
    """Train each job that has no mistake. A job comes with the path to call it by if it cannot be read."""
    places = _checked(loaders, listener)
    runs = Runs(places)
    for name, place in zip(runs.as_event().names, places, strict=True):
        if place.error:
            listener(events.Notice(f"{name} is left out: {place.error}"))
    process.stop_pressed.clear()
    for place in places:
        if place.job is None or place.error:
            continue
        place.state = "training"
        try:
            listener(runs.as_event())
            place.run = training.train(place.job, listener)
        except KeyboardInterrupt:
            place.state = "waiting"
            break
        except (NbtrainError, OSError) as error:
            if hosts.launched_processes():  # the other processes could not follow
                raise
            place.fail(error)
            listener(events.Notice(f"{place.output} failed: {error}"))
        else:
            runs.append(place.run)
            place.state = "finished" if place.run.finished or not hosts.is_main_process() else "stopped"
        if place.state == "stopped" or process.stop_pressed.is_set():
            break
    if "waiting" in runs.states:
        listener(events.Notice(f"{counted(runs.states.count('waiting'), 'job')} left. Run them all again to continue."))
    listener(runs.as_event())
    return runs


def _checked(loaders: Sequence[tuple[Path, Loader]], listener: events.Listener) -> list[_Place]:
    """Check every job. Raises `UserError` if none of them can be trained."""
    if not loaders:
        raise UserError("There are no jobs to train. Give a list of jobs, or of job files.")

    def only_progress(event: events.Event) -> None:
        if isinstance(event, events.Progress):  # each job says the rest when its turn comes
            listener(event)

    places: list[_Place] = []
    for given_as, load in loaders:
        place = _Place(given_as)
        try:
            place.job = load()
            place.output = Path(place.job.output)
            _require_own_output(place.output, places)
            Preflight(place.job, only_progress).check()
        except UserError as error:
            place.fail(error)
        places.append(place)
    if all(place.error for place in places):
        problems = [
            f"Job {number} ({place.output.name}): {place.error}".replace("\n", "\n  ")
            for number, place in enumerate(places, 1)
        ]
        raise UserError(listing("Nothing was trained, since no job can be:", problems))
    return places


def _require_own_output(output: Path, earlier: Sequence[_Place]) -> None:
    own = Path(os.path.realpath(output))
    for number, place in enumerate(earlier, 1):
        other = Path(os.path.realpath(place.output))
        if not place.error and (own.is_relative_to(other) or other.is_relative_to(own)):
            message = f"Job {number} writes to {min(own, other)} too. Give each job an output of its own."
            raise UserError.about("output", message)
