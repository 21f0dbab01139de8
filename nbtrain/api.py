"""The functions that notebooks and the command line call. None of them imports torch."""

from __future__ import annotations

import os

from nbtrain.data.check import check_photos
from nbtrain.data.report import Report
from nbtrain.errors import UserError
from nbtrain.job import Job
from nbtrain.launch import training
from nbtrain.launch.events import Listener
from nbtrain.launch.progress import ProgressBar, or_progress_bar
from nbtrain.memory import hardware, planning
from nbtrain.memory.plan import Plan
from nbtrain.models.describe import describe
from nbtrain.pictures import Pictures
from nbtrain.results.run import Run

JobOrFile = Job | str | os.PathLike[str]


def train(job: JobOrFile, on_event: Listener | None = None) -> Run:
    """Check, plan and train a job in a fresh worker process. Running it again continues it.

    Interrupting saves, and returns the run as far as it came. `on_event` replaces the progress bar.
    """
    return training.train(_as_job(job), or_progress_bar(on_event))


def cache_priors(job: JobOrFile, on_event: Listener | None = None) -> Pictures:
    """Make the job's class images now, so that they can be looked at before training."""
    return training.cache_priors(_as_job(job), or_progress_bar(on_event))


def check(job: JobOrFile) -> Report:
    """Decode every photo and caption, and show what the model will see. No weights are loaded."""
    job = _as_job(job)
    base = describe(job)
    return check_photos(job, job.resolution or base.resolution, base)


def plan(job: JobOrFile, gpu: str | float | None = None) -> Plan:
    """The fastest settings that fit this machine, or `gpu`: a card's name, or a size in GiB. It needs no photos."""
    job = _as_job(job)
    base = describe(job)
    job = job.for_family(base.spec)
    if gpu is not None:
        return planning.make_plan(job, base, hardware.named(gpu), ProgressBar())
    machine = planning.this_machine(job.replace(device="auto") if job.device == "cuda" else job, base)
    if planning.lacks_gpu(job, base, machine) or (job.device == "cuda" and machine.device != "cuda"):
        return planning.make_plan(
            job, base, hardware.T4, ProgressBar(), notes=("There is no GPU here, so this plan is for a T4.",)
        )
    return planning.make_plan(job, base, machine, ProgressBar())


def _as_job(job: JobOrFile) -> Job:
    if isinstance(job, Job):
        return job.anchored()
    if isinstance(job, str | os.PathLike):
        return Job.load(job)
    raise UserError(f"Expected a Job or a job file's path, not a {type(job).__name__}. From a form, pass form.job.")
