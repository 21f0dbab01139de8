"""The functions that notebooks and the command line call. None of them imports torch."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.bars import say
from nbtrain.core.errors import UserError
from nbtrain.core.fast_recipe import USUAL_PHOTOS
from nbtrain.core.job import Job
from nbtrain.core.limits import require_within_limits
from nbtrain.core.pictures import Pictures
from nbtrain.core.rates import rate_warnings
from nbtrain.data.report import Report
from nbtrain.data.survey import survey_if_at_hand
from nbtrain.data.text_load import text_load
from nbtrain.events import Listener
from nbtrain.kernel import captioning, comparison, job_queue, local, masking, training
from nbtrain.kernel.process import saving_on_sigterm
from nbtrain.kernel.progress import ProgressBar, or_progress_bar
from nbtrain.kernel.run import Run
from nbtrain.models.describe import describe
from nbtrain.planning import hardware
from nbtrain.planning.plan import Plan
from nbtrain.practice import world
from nbtrain.practice.demo import NEW_SCENES, PHOTO_SCENES, practice_job
from nbtrain.runs.changes import with_init_lora
from nbtrain.runs.kept_photos import as_local_again, with_kept_photos
from nbtrain.runs.pair_settings import for_base, with_found_sources
from nbtrain.runs.working_copies import begun_at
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

    A job that fails does not end the rest. Interrupting saves and ends the queue, and running it again continues.
    """
    jobs = [jobs] if isinstance(jobs, Job | str) or not isinstance(jobs, Iterable) else jobs  # type: ignore[list-item]
    loaders = [
        (Path(job.output).name if isinstance(job, Job) else "", functools.partial(_as_job, job, **changes))
        for job in jobs
    ]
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
    notes: list[str] = []
    job = _with_its_sources(job, notes.append)
    base = describe(job)
    job = for_base(job, base)
    beginning = with_init_lora(job, base, begun_at(Path(job.output)) if job.init_lora else None)
    report = masking.check_with_masks(job, base, ProgressBar())
    report.notes = [*notes, *beginning.notes, *rate_warnings(job, base.is_full_size)]
    return report


def caption(job: JobOrFile, on_event: Listener | None = None) -> captioning.Captions:
    """Have the job's `caption_model` describe each photo that has no caption of its own. Running it again continues.

    The captions are kept in the project, or in the run's folder. `check` and `train` then use them.
    """
    return captioning.caption(_with_its_sources(job), or_progress_bar(on_event))


def plan(job: JobOrFile, gpu: str | float | None = None) -> Plan:
    """The fastest settings that fit this machine, or `gpu`: a card's name, or a size in GiB. It needs no photos."""
    job = _with_its_sources(job)
    base, photos = describe(job), survey_if_at_hand(job)
    job = for_base(job.in_steps(photos.photos_in_epoch) if photos else job, base).for_family(base.spec)
    notes = (
        [f"Without the photos, epochs cannot be counted, so the time is for {job.steps} steps."] if job.epochs else []
    )
    if photos and photos.photos:
        job = job.for_photos(photos.photos)
    elif job.is_fast and not job.model_fields_set & {"steps", "epochs"}:
        notes.append(f"The steps follow the number of photos, and this plan is for {USUAL_PHOTOS}.")
    if job.init_lora and not os.path.exists(job.init_lora) and not begun_at(Path(job.output)):
        notes.append("init_lora is not here, so this plan is for the job's own rank and targets.")
    elif job.init_lora:
        beginning = with_init_lora(job, base, begun_at(Path(job.output)))
        job, base, notes = beginning.job, beginning.base, notes + beginning.notes
    notes += rate_warnings(job, base.is_full_size)
    if gpu is not None:
        machine = hardware.named(gpu)
    else:
        machine = local.this_machine(job.replace(device="auto") if job.device == "cuda" else job, base)
        if local.lacks_gpu(job, base, machine) or (job.device == "cuda" and machine.device != "cuda"):
            machine = hardware.T4
            notes.append("There is no GPU here, so this plan is for a T4.")
    texts = text_load(job, base, photos.captions if photos else None)
    return local.make_plan(job, base, machine, ProgressBar(), notes=tuple(notes), texts=texts)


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
    return run, pictures.save_new(pictures.labelled_rows(rows), run.path.parent / "sheet.png")


def _with_its_sources(job: JobOrFile, say: Callable[[str], None] = lambda text: None) -> Job:
    """Pictures that are gone are taken from the run's copy, as in training."""
    job = _as_job(job)
    begun = begun_at(Path(job.output))
    return with_kept_photos(with_found_sources(as_local_again(job, begun), begun, say), begun, say)


def _as_job(job: JobOrFile, /, **changes: Any) -> Job:
    if not isinstance(job, Job | str | os.PathLike):
        raise UserError(f"Expected a Job or a job file's path, not a {type(job).__name__}. From a form, pass form.job.")
    job = (job.replace(**changes) if changes else job).anchored() if isinstance(job, Job) else Job.load(job, **changes)
    require_within_limits(job)
    return job
