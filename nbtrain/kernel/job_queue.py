"""`train_all`, from the kernel's side: check every job, and then train one after another."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import NbtrainError, UserError, listing
from nbtrain.core.job import Job
from nbtrain.core.text import counted, html_table, short_names
from nbtrain.kernel import process, training
from nbtrain.kernel.preflight import Preflight
from nbtrain.kernel.run import Run

Loader = Callable[[], Job]


class Runs(list[Run]):
    """The runs of the jobs that finished or were stopped, in order. `failures` has the others' errors, by output."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        super().__init__()
        self.jobs, self.failures = list(jobs), dict[Path, Exception]()
        self.states: list[Any] = ["waiting"] * len(jobs)

    @property
    def finished(self) -> bool:
        return set(self.states) == {"finished"}

    def as_event(self) -> events.Queue:
        outputs = [Path(job.output) for job in self.jobs]
        return events.Queue(
            short_names(outputs), list(self.states), [str(self.failures.get(one, "")) for one in outputs]
        )

    def to_json(self) -> list[dict[str, Any]]:
        """One object for each job. Those that have no run have its keys all the same."""
        runs, queue = iter(self), self.as_event()
        no_run = dict.fromkeys(["weights", "step", "resumed_from", "exact", "processes", "class_images"])
        return [
            (
                next(runs).to_json()
                if state in ("finished", "stopped")
                else no_run | {"run": job.output, "finished": False}
            )
            | {"state": state, "error": error or None}
            for job, state, error in zip(self.jobs, queue.states, queue.errors, strict=True)
        ]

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


def train_all(loaders: Sequence[tuple[str, Loader]], listener: events.Listener) -> Runs:
    """Each job comes with what to call it in a message."""
    runs = Runs(_checked(loaders, listener))
    process.stop_pressed.clear()
    for index, job in enumerate(runs.jobs):
        runs.states[index] = "training"
        try:
            listener(runs.as_event())
            run = training.train(job, listener)
        except KeyboardInterrupt:
            runs.states[index] = "waiting"
            break
        except (NbtrainError, OSError) as error:
            if hosts.launched_processes():  # the other processes could not follow
                raise
            runs.states[index], runs.failures[Path(job.output)] = "failed", error.with_traceback(None)
            listener(events.Notice(f"{job.output} failed: {error}"))
        else:
            runs.append(run)
            runs.states[index] = "finished" if run.finished or not hosts.is_main_process() else "stopped"
        if runs.states[index] == "stopped" or process.stop_pressed.is_set():
            break
    if "waiting" in runs.states:
        listener(events.Notice(f"{counted(runs.states.count('waiting'), 'job')} left. Run them all again to continue."))
    listener(runs.as_event())
    return runs


def _checked(loaders: Sequence[tuple[str, Loader]], listener: events.Listener) -> list[Job]:
    if not loaders:
        raise UserError("There are no jobs to train. Give a list of jobs, or of job files.")
    jobs, problems = dict[str, Job](), []

    def only_progress(event: events.Event) -> None:
        if isinstance(event, events.Progress):  # each job says the rest when its turn comes
            listener(event)

    for number, (name, load) in enumerate(loaders, 1):
        label = f"Job {number} ({name})" if name else f"Job {number}"
        try:
            jobs[label] = load()
            Preflight(jobs[label], only_progress).check()
        except UserError as error:
            problems.append(f"{label}: {error}".replace("\n", "\n  "))
    outputs = {label: Path(os.path.realpath(job.output)) for label, job in jobs.items()}
    for (first, one), (second, other) in itertools.combinations(outputs.items(), 2):
        if one.is_relative_to(other) or other.is_relative_to(one):
            problems.append(f"{first} and {second} both write to {min(one, other)}. Give each an output of its own.")
    if problems:
        raise UserError(listing("Nothing was trained, since not every job can be:", problems))
    return list(jobs.values())
