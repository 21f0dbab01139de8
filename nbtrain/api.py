"""The functions that notebooks and the command line call. None of them imports torch."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.bars import say
from nbtrain.core.errors import UserError
from nbtrain.core.pictures import Pictures
from nbtrain.data.layouts.own_files import MADE_FOR
from nbtrain.data.report import Report
from nbtrain.events import Listener
from nbtrain.kernel import captioning, comparison, job_queue, local, masking, training
from nbtrain.kernel.process import saving_on_sigterm
from nbtrain.kernel.progress import ProgressBar, or_progress_bar, photo_counter
from nbtrain.kernel.run import Run
from nbtrain.planning.plan import Plan
from nbtrain.practice import world
from nbtrain.practice.demo import NEW_SCENES, PHOTO_SCENES, practice_job
from nbtrain.recipes.importing import import_recipe
from nbtrain.resolving.resolver import Resolver
from nbtrain.settings.job import Job
from nbtrain.settings.limits import require_within_limits
from nbtrain.sharing.notebook import write_notebook

JobOrFile = Job | str | os.PathLike[str]


def train(job: JobOrFile, on_event: Listener | None = None, *, from_step: int | None = None) -> Run:
    """Check, plan and train a job in a fresh worker process. Running it again continues it.

    Interrupting saves, and returns the run as far as it came. `on_event` replaces the progress bar.
    `from_step` goes on from an earlier checkpoint; the steps after it are kept, as a run of their own.
    """
    if from_step is not None and (not isinstance(from_step, int) or isinstance(from_step, bool)):
        raise UserError(f"from_step is {from_step!r}, and must be a whole number: one of run.steps, or 0.")
    with saving_on_sigterm():
        return training.train(_as_job(job), or_progress_bar(on_event), from_step)


def train_all(jobs: Iterable[JobOrFile], on_event: Listener | None = None, **changes: Any) -> job_queue.Runs:
    """Check all of the jobs, and then train one after another. `changes` are settings for every one of them.

    A job that has a mistake is reported at once, and left out. One that fails later does not end the rest either.
    Interrupting saves and ends the queue, and running it again continues.
    """
    jobs = [jobs] if isinstance(jobs, Job | str) or not isinstance(jobs, Iterable) else jobs  # type: ignore[list-item]
    loaders = [(_given_as(job), functools.partial(_as_job, job, **changes)) for job in jobs]
    with saving_on_sigterm():
        return job_queue.train_all(loaders, or_progress_bar(on_event))


def compare(
    runs: Any,
    prompts: str | Sequence[str] | None = None,
    count: int = 2,
    seed: int = 0,
    *,
    score: bool = True,
    on_event: Listener | None = None,
) -> comparison.Comparison:
    """One picture with a row for each run, from the same seeds, labelled by the settings that differ; and their scores.

    `runs` is a list of runs or their folders, each alone or as (run, step). One run, or a project's folder, stands for
    all of the project's attempts.
    """
    return comparison.compare(runs, prompts, count, seed, score, or_progress_bar(on_event))


def cache_priors(job: JobOrFile, on_event: Listener | None = None) -> Pictures:
    """Make the job's class images now, so that they can be looked at before training."""
    return training.cache_priors(_as_job(job), or_progress_bar(on_event))


def check(job: JobOrFile) -> Report:
    """Decode every photo and caption, and show what the model will see. Only automatic masks load any weights."""
    job, listener = _as_job(job), ProgressBar()
    resolver = Resolver(photo_counter(listener))
    resolved = resolver.resolve(job)
    resolved.require_usable()
    if masking.find_missing(resolved.job, resolved.data.photos, listener):
        resolver.look_again()
        resolved = resolver.resolve(job)
        resolved.require_usable()
    return resolved.report()


def caption(job: JobOrFile, on_event: Listener | None = None) -> captioning.Captions:
    """Have the job's `caption_model` describe each photo that has no caption of its own. Running it again continues.

    The captions are kept in the project, or in the run's folder. `check` and `train` then use them.
    """
    return captioning.caption(_as_job(job), or_progress_bar(on_event))


def plan(job: JobOrFile, gpu: str | float | None = None) -> Plan:
    """The fastest settings that fit this machine, or `gpu`: a card's name, or a size in GiB. It needs no photos."""
    listener = ProgressBar()
    resolved = Resolver(photo_counter(listener)).resolve(_as_job(job), for_a_plan=True)
    return local.plan_for_card(resolved, gpu, listener)


def notebook(name: str, job: JobOrFile | None = None, output: str | os.PathLike[str] | None = None) -> Path:
    """Write the tutorial `name` as a notebook that installs nbtrain by itself, and return its path.

    Its form starts with `job`'s settings, without private paths, captions or tokens.
    """
    shared = write_notebook(name, job, output)
    say(shared.describe())
    return shared.path


def demo(output: str | os.PathLike[str] = "nbtrain-demo", on_event: Listener | None = None) -> tuple[Run, Path]:
    """Train on the practice subject, and return the run and a sheet that shows what it learned."""
    job = practice_job(output).replace(preview_every=0)
    run = train(job, on_event)
    if not run.finished:
        raise KeyboardInterrupt
    assert job.prompt and job.class_prompt
    report, count = check(job), len(PHOTO_SCENES)
    places = [world.SCENES[scene][0] for scene in NEW_SCENES]
    rows = [
        ("The photos", [report.crop(photo) for photo in report.photos]),
        (f'Before: "{job.prompt}"', run.sample(job.prompt, count, base=True, on_event=on_event)),
        (f'After: "{job.prompt}"', run.sample(job.prompt, count, on_event=on_event)),
        (
            f'After, in places that no photo shows: "... {places[0]}", "... {places[1]}"',
            [
                image
                for index, place in enumerate(places)
                for image in run.sample(f"{job.prompt} {place}", count // 2, index * count, on_event=on_event)
            ],
        ),
        (
            f'After, other balls are still themselves: "{job.class_prompt}"',
            run.sample(job.class_prompt, count, on_event=on_event),
        ),
    ]
    return run, pictures.save_new(pictures.labelled_rows(rows), run.path.parent / "sheet.png", {MADE_FOR: "demo"})


def _given_as(job: JobOrFile) -> Path:
    """Return the path to call a job by before it has been read: its output, or its file."""
    if isinstance(job, Job):
        return Path(job.output).absolute()
    return Path(job if isinstance(job, str | os.PathLike) else type(job).__name__).absolute()


def _as_job(job: JobOrFile, /, **changes: Any) -> Job:
    if not isinstance(job, Job | str | os.PathLike):
        raise UserError(f"Expected a Job or a job file's path, not a {type(job).__name__}. From a form, pass form.job.")
    job = (job.replace(**changes) if changes else job).anchored() if isinstance(job, Job) else Job.load(job, **changes)
    require_within_limits(job)
    return job


def _read_recipe(*sources: str | os.PathLike[str]) -> Job:
    imported = import_recipe(*sources)
    say(imported.report())
    return imported.job


Job._recipe_reader = _read_recipe
