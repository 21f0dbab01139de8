"""Carry out `train_all`: check every job, and then train one after another."""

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
class _QueuedJob:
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

    def __init__(self, queue: Sequence[_QueuedJob]) -> None:
        super().__init__()
        self._queue = queue

    @property
    def jobs(self) -> list[Job]:
        """The jobs that could be read, in order."""
        return [item.job for item in self._queue if item.job]

    @property
    def states(self) -> list[Any]:
        """For each job: "waiting", "training", "finished", "stopped" or "failed"."""
        return [item.state for item in self._queue]

    @property
    def failures(self) -> dict[Path, Exception]:
        """The error of each job that failed, by its output folder."""
        return {item.output: item.error for item in self._queue if item.error}

    @property
    def finished(self) -> bool:
        """Whether every job has finished."""
        return set(self.states) == {"finished"}

    def as_event(self) -> events.Queue:
        """Return the event that reports the state of the whole queue."""
        names = names_of([item.output for item in self._queue])
        return events.Queue(names, self.states, [str(item.error or "") for item in self._queue])

    def to_json(self) -> list[dict[str, Any]]:
        """Return one object for each job. A job that has no run gets the same keys, with null values."""
        no_run = dict.fromkeys(["weights", "step", "resumed_from", "exact", "processes", "class_images"])
        objects = []
        for item in self._queue:
            summary = no_run | {"run": str(item.output), "finished": False}
            if item.run:
                summary = item.run.to_json()
            error = str(item.error or "")
            objects.append(summary | {"state": item.state, "error": error or None})
        return objects

    def __repr__(self) -> str:
        return "\n".join(": ".join(filter(None, row)) for row in self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows(), "left")

    def _rows(self) -> list[list[str]]:
        rows = []
        for name, summary in zip(self.as_event().names, self.to_json(), strict=True):
            detail = summary["error"] or summary["weights"] or ""
            rows.append([name, summary["state"], detail])
        return rows


def train_all(loaders: Sequence[tuple[Path, Loader]], listener: events.Listener) -> Runs:
    """Train each job that passes its checks. Each loader comes with a path that names the job if it cannot be read."""
    queue = _checked(loaders, listener)
    runs = Runs(queue)
    for name, item in zip(runs.as_event().names, queue, strict=True):
        if item.error:
            listener(events.Notice(f"{name} is left out: {item.error}"))
    process.stop_pressed.clear()
    for item in queue:
        if item.job is None or item.error:
            continue
        item.state = "training"
        try:
            listener(runs.as_event())
            item.run = training.train(item.job, listener)
        except KeyboardInterrupt:
            item.state = "waiting"
            break
        except (NbtrainError, OSError) as error:
            if hosts.launched_processes():  # the other processes could not follow
                raise
            item.fail(error)
            listener(events.Notice(f"{item.output} failed: {error}"))
        else:
            runs.append(item.run)
            item.state = "finished"
            if not item.run.finished and hosts.is_main_process():
                item.state = "stopped"
        if item.state == "stopped" or process.stop_pressed.is_set():
            break
    waiting = runs.states.count("waiting")
    if waiting:
        listener(events.Notice(f"{counted(waiting, 'job')} left. Run them all again to continue."))
    listener(runs.as_event())
    return runs


def _checked(loaders: Sequence[tuple[Path, Loader]], listener: events.Listener) -> list[_QueuedJob]:
    """Check every job. Raises `UserError` if none of them can be trained."""
    if not loaders:
        raise UserError("There are no jobs to train. Give a list of jobs, or of job files.")

    def only_progress(event: events.Event) -> None:
        if isinstance(event, events.Progress):  # each job says the rest when its turn comes
            listener(event)

    queue: list[_QueuedJob] = []
    for given_as, load in loaders:
        item = _QueuedJob(given_as)
        try:
            item.job = load()
            item.output = Path(item.job.output)
            _require_own_output(item.output, queue)
            Preflight(item.job, only_progress).check()
        except UserError as error:
            item.fail(error)
        queue.append(item)
    if all(item.error for item in queue):
        problems = [
            f"Job {number} ({item.output.name}): {item.error}".replace("\n", "\n  ")
            for number, item in enumerate(queue, 1)
        ]
        raise UserError(
            listing("Nothing was trained, because every job has a mistake:", problems), code="no_job_can_train"
        )
    return queue


def _require_own_output(output: Path, earlier: Sequence[_QueuedJob]) -> None:
    own = Path(os.path.realpath(output))
    for number, item in enumerate(earlier, 1):
        other = Path(os.path.realpath(item.output))
        if not item.error and (own.is_relative_to(other) or other.is_relative_to(own)):
            message = f"Job {number} writes to {min(own, other)} too. Give each job an output of its own."
            raise UserError.about("output", message)
