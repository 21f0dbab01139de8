"""The public functions, which notebooks and the command line call. None of them imports torch."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from nbtrain.auditing.audit import Audit
from nbtrain.core import hosts, pictures
from nbtrain.core.bars import say
from nbtrain.core.errors import UserError
from nbtrain.core.pictures import Pictures
from nbtrain.data.layouts.own_files import MADE_FOR
from nbtrain.data.report import Report
from nbtrain.events import Listener
from nbtrain.kernel import auditing, captioning, cleaning, comparison, job_queue, local, masking, training, warm_worker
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
    """Check, plan and train a job in a fresh worker process, and return its run.

    `job` is a `Job` or the path of a job file. Calling this again with the same job continues from the last checkpoint.
    An interrupt (the stop button, or Ctrl+C) saves a checkpoint and returns the unfinished run.

    `on_event` is called with each event of `nbtrain.events`, and replaces the progress bar.
    `from_step` continues from an earlier checkpoint. The later steps are kept as a separate run.

    Raises `UserError` for a mistake in the job or its files, and `TrainingError` if training fails.
    """
    if from_step is not None and (not isinstance(from_step, int) or isinstance(from_step, bool)):
        raise UserError(f"from_step is {from_step!r}, and must be a whole number: one of run.steps, or 0.")
    with saving_on_sigterm():
        return training.train(_as_job(job), or_progress_bar(on_event), from_step)


def train_all(jobs: Iterable[JobOrFile], on_event: Listener | None = None, **changes: Any) -> job_queue.Runs:
    """Check several jobs, train them one after another, and return their runs.

    `changes` are settings that apply to every job. A job that has a mistake is reported at once and skipped, and one
    that fails later does not stop the others. Their errors are in the result's `failures`.
    An interrupt saves a checkpoint and ends the queue. The same call then continues it.
    """
    if isinstance(jobs, Job | str) or not isinstance(jobs, Iterable):
        jobs = [jobs]  # type: ignore[list-item]
    # The queue loads each job itself, so that one unreadable file does not stop the others.
    loaders = [(_identifying_path(job), functools.partial(_as_job, job, **changes)) for job in jobs]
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
    """Sample several runs from the same seeds, and return one image with a row for each run.

    `runs` is a list of runs or their folders, each alone or as `(run, step)`. One run of a project, or the project's
    folder, stands for all of the project's attempts. Each row has `count` samples of each prompt, and is labelled with
    the settings that differ. Unless `score` is false, the runs are also scored, and the result's `best` is the winner.
    """
    return comparison.compare(runs, prompts, count, seed, score, or_progress_bar(on_event))


def cache_priors(job: JobOrFile, on_event: Listener | None = None) -> Pictures:
    """Generate and return the job's class images, so that you can look at them before training."""
    return training.cache_priors(_as_job(job), or_progress_bar(on_event))


def check(job: JobOrFile) -> Report:
    """Read every photo and caption, and return a report of what the model will see.

    This loads no model, unless the job asks for automatic masks. Raises `UserError` for a mistake in the job
    or its files.
    """
    job = _as_job(job)
    listener = ProgressBar()
    resolver = Resolver(photo_counter(listener))
    resolved = resolver.resolve(job)
    resolved.require_usable()
    if masking.find_missing(resolved.job, resolved.data.photos, listener):
        resolver.look_again()
        resolved = resolver.resolve(job)
        resolved.require_usable()
    return resolved.report()


def audit(job: JobOrFile, on_event: Listener | None = None) -> Audit:
    """Look for photos that would spoil the result, and return a finding for each, with what to do.

    It finds blur, bad exposure, heavy compression, near-duplicates, an odd one out, a subject that is too small, and a
    set with only one background or pose. It downloads the image model DINOv2, and changes no file.
    """
    listener = or_progress_bar(on_event)
    resolved = Resolver(photo_counter(listener)).resolve(_as_job(job))
    resolved.require_usable()
    return auditing.audit(resolved, listener)


def caption(job: JobOrFile, on_event: Listener | None = None) -> captioning.Captions:
    """Caption each photo that has no caption of its own with the job's `caption_model`, and return the captions.

    They are saved in the project, or else in the run's folder, where `check` and `train` find them.
    After an interrupt, calling this again continues with the photos that are left.
    """
    return captioning.caption(_as_job(job), or_progress_bar(on_event))


def plan(job: JobOrFile, gpu: str | float | None = None) -> Plan:
    """Return the fastest settings with which the job fits a GPU, and the memory that it will need.

    `gpu` is a card's name, such as `"T4"`, or a size in GiB. Without it, the plan is for this machine, or for a T4 if
    this machine has no GPU. The job's photos need not exist yet.
    """
    listener = ProgressBar()
    resolved = Resolver(photo_counter(listener)).resolve(_as_job(job), for_a_plan=True)
    return local.plan_for_card(resolved, gpu, listener)


def clean(run: Run | str | os.PathLike[str] | None = None, dry_run: bool = False) -> cleaning.DiskUse:
    """Free the disk space of what can be made again, and return a table of what the run and the caches took.

    That is the cache's encoded captions, encoded photos and class images, and the exports of a run's earlier steps.
    Checkpoints, the last and the best step's exports, samples and your own files are never deleted. `run` may also be
    a project's folder. With `dry_run`, nothing is deleted.
    """
    runs = []
    if run is not None:
        runs = comparison.open_runs(run)
    return cleaning.clean(runs, dry_run)


def notebook(name: str, job: JobOrFile | None = None, output: str | os.PathLike[str] | None = None) -> Path:
    """Write the tutorial `name` as a notebook that installs nbtrain by itself, and return its path.

    The notebook's form starts with the settings of `job`, without private paths, captions or tokens.
    `output` is the file to write, which is `NAME.ipynb` by default.
    """
    shared = write_notebook(name, job, output)
    say(shared.describe())
    return shared.path


def demo(output: str | os.PathLike[str] = "nbtrain-demo", on_event: Listener | None = None) -> tuple[Run, Path]:
    """Teach the practice model a toy, and return the run and the path of a sheet of samples from before and after.

    This needs no GPU, token or download. Everything is written to the folder `output`.
    """
    job = practice_job(output).replace(preview_every=0)
    run = train(job, on_event)
    if not run.finished:
        raise KeyboardInterrupt
    assert job.prompt and job.class_prompt

    count = len(PHOTO_SCENES)
    report = check(job)
    photos = [report.crop(photo) for photo in report.photos]
    before = run.sample(job.prompt, count, base=True, on_event=on_event)
    after = run.sample(job.prompt, count, on_event=on_event)
    places = [world.SCENES[scene][0] for scene in NEW_SCENES]
    in_new_places: list[Image.Image] = []
    for index, place in enumerate(places):
        in_new_places.extend(run.sample(f"{job.prompt} {place}", count // 2, seed=index * count, on_event=on_event))
    of_the_class = run.sample(job.class_prompt, count, on_event=on_event)

    rows = [
        ("The photos", photos),
        (f'Before: "{job.prompt}"', before),
        (f'After: "{job.prompt}"', after),
        (f'After, in places that no photo shows: "... {places[0]}", "... {places[1]}"', in_new_places),
        (f'After, other balls are still themselves: "{job.class_prompt}"', of_the_class),
    ]
    sheet = pictures.save_new(pictures.labelled_rows(rows), run.path.parent / "sheet.png", {MADE_FOR: "demo"})
    return run, sheet


def flush_drive(remount: bool = False) -> None:
    """Wait until Google Drive has uploaded everything.

    Call this before you end a Colab runtime. Elsewhere it does nothing. Colab can only flush Drive by unmounting it, so
    pass `remount=True` to mount it again and keep working. Raises `UserError` if Drive does not confirm the upload.
    """
    if not hosts.has_mounted_drive():
        return
    warm_worker.release()  # the model that it keeps for sampling may be mapped from files on Drive
    hosts.flush_and_unmount_drive(remount)


def _identifying_path(job: JobOrFile) -> Path:
    """Return the path that names a job in the queue before it is loaded: its output folder, or its job file."""
    if isinstance(job, Job):
        return Path(job.output).absolute()
    if isinstance(job, str | os.PathLike):
        return Path(job).absolute()
    return Path(type(job).__name__).absolute()  # not a job at all, which `_as_job` will report


def _as_job(job: JobOrFile, /, **changes: Any) -> Job:
    """Return a `Job` with absolute paths and with `changes` applied, reading it from its file if needed."""
    if isinstance(job, Job):
        if changes:
            job = job.replace(**changes)
        job = job.anchored()
    elif isinstance(job, str | os.PathLike):
        job = Job.load(job, **changes)
    else:
        raise UserError(f"Expected a Job or a job file's path, not a {type(job).__name__}. From a form, pass form.job.")
    require_within_limits(job)
    return job


def _read_recipe(*sources: str | os.PathLike[str]) -> Job:
    """Import another trainer's recipe for `Job.from_recipe`, and print the report."""
    imported = import_recipe(*sources)
    say(imported.report())
    return imported.job


Job._recipe_reader = _read_recipe
