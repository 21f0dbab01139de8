"""Look at this machine's hardware and packages, and plan a job for it."""

from __future__ import annotations

import importlib.util
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from nbtrain import events
from nbtrain.core import credentials, hosts
from nbtrain.core.errors import UserError
from nbtrain.core.findings import Level
from nbtrain.data.text_load import TextLoad, text_load
from nbtrain.kernel import warm_worker
from nbtrain.kernel.process import run_alone
from nbtrain.models.base import Base
from nbtrain.planning import disks, hardware, profile, time_fitting
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.plan import Plan, best_plan
from nbtrain.planning.search import SetupSearch, emulates, starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.planning.times import PictureCounts
from nbtrain.resolving.resolved import Resolved
from nbtrain.runs.record import Record, read_record
from nbtrain.settings.fast_recipe import USUAL_PHOTOS
from nbtrain.settings.job import POLICIES, Job
from nbtrain.tasks import FitProfile

_SETUP_THAT_SETS_THE_PACE = (
    "resolution",
    "precision",
    "processes",
    "micro_batch",
    "gradient_checkpointing",
    "quantize",
)


def this_machine(job: Job, base: Base, failed_modes: Set[str] = frozenset()) -> Hardware:
    """Return the hardware that the job would run on. The `failed_modes` of fp16 are marked as broken on it."""
    processes = 1 if job.processes == "auto" else job.processes
    if processes > 1 and hosts.on_windows() and not hosts.launched_processes():
        raise UserError(
            f"processes is {processes}, but Windows can start only one. Leave processes out, or use WSL.",
            code="one_process_on_windows",
        )
    if (
        job.optimizer == "adafactor"
        and not job.training_method.has_frozen_base
        and (hosts.launched_processes() or 1) > 1
    ):
        raise UserError("adafactor trains on one card. Start the job without torchrun, or leave optimizer out.")
    found = hardware.probe(job.device, processes)
    broken = {package for package in ("bitsandbytes", "xformers") if not _is_installed(package)}
    broken.update(failed_modes)
    if hosts.launched_processes():
        broken.add(hardware.PLAIN_FP16)  # under torchrun a job cannot switch modes, so it starts in the safe one
    return replace(
        found,
        # An idle sampling worker is released before anything else starts.
        free_gib=found.free_gib + warm_worker.held_gib(),
        ram_gib=found.ram_gib + warm_worker.ram_gib(),
        disks=disks.probe(job, base),
        is_this_machine=True,
        downloaded_gib=disks.downloaded_gib(job, base),
        broken=found.broken | broken,
        count=hosts.launched_processes() or found.count,
    )


def failed_modes(record: Record | None) -> set[str]:
    """Return the modes of fp16 that the run has had to give up, so that they are not tried again."""
    modes = set()
    if record and record.plan.get("mixed_fp16"):
        modes.add(hardware.PLAIN_FP16)
    if record and record.plan.get("overflowed"):
        modes.add("fp16")
    return modes


def lacks_gpu(job: Job, base: Base, machine: Hardware) -> bool:
    """Return whether a full-size model would run on the CPU without the job having asked for that."""
    return base.is_full_size and machine.device == "cpu" and job.device != "cpu"


def require_gpu(job: Job, base: Base, machine: Hardware) -> None:
    """Raise `UserError` if the job needs a GPU and there is none."""
    if lacks_gpu(job, base, machine):
        raise UserError(
            f"{job.model} is a full-size model, and no GPU was found. {hardware.NO_GPU_ADVICE} To run on the CPU all"
            ' the same, at about a minute a step, set device = "cpu". To try nbtrain out, use model = "practice".'
        )


def prepare_trackers(job: Job) -> None:
    """Raise `UserError` for a tracker that is not installed, and read the keys, since the worker cannot ask Colab."""
    for name in job.trackers:
        if not _is_installed(name):
            raise UserError(
                f"The tracker {name} is not installed. Run `pip install {name}`, or take it out of trackers."
            )
        if name in credentials.TRACKER_KEYS:
            credentials.secret(credentials.TRACKER_KEYS[name], fresh=True)


def needs_plan(job: Job, base: Base, machine: Hardware) -> bool:
    """Return whether to plan the job. A small model on a CPU fits as it is, so an unknown one is not worth a trace."""
    if machine.device != "cpu" or job.memory_limit != "auto" or base.is_full_size:
        return True
    return profile.find(job, base, starting_setup(job, base, machine).mode) is not None


def plan_of(resolved: Resolved, machine: Hardware, listener: events.Listener, notes: tuple[str, ...] = ()) -> Plan:
    """Return the plan for a resolved job, with the shapes and the captions of its photos."""
    captions = [photo.captions for photo in resolved.data.photos] or None
    texts = text_load(resolved.job, resolved.base, captions)
    pictures = PictureCounts()
    if resolved.data.photos:
        pictures = PictureCounts(len(resolved.data.photos), tuple(map(len, resolved.data.class_images.values())))
    plan = make_plan(resolved.job, resolved.base, machine, listener, resolved.has_mixed_shapes, notes, texts, pictures)
    if resolved.open_budget:
        return time_fitting.filling(plan, resolved.open_budget)
    return plan


def plan_for_card(resolved: Resolved, gpu: str | float | None, listener: events.Listener) -> Plan:
    """Return the plan for `gpu`, or else for this machine, with notes on the job's settings."""
    job = resolved.job
    base = resolved.base
    notes = [finding.message for finding in resolved.about_settings if finding.level is not Level.ERROR]
    if not resolved.data.photos and "steps" in resolved.defaults:
        notes.append(f"The steps follow the number of photos, and this plan is for {USUAL_PHOTOS}.")
    if gpu is not None:
        return plan_of(resolved, hardware.named(gpu), listener, tuple(notes))
    probed_job = job
    if job.device == "cuda":
        probed_job = job.replace(device="auto")  # a missing card is no error here
    machine = this_machine(probed_job, base)
    if lacks_gpu(job, base, machine) or (job.device == "cuda" and machine.device != "cuda"):
        machine = hardware.T4
        notes.append("There is no GPU here, so this plan is for a T4.")
    return plan_of(resolved, machine, listener, tuple(notes))


def make_plan(
    job: Job,
    base: Base,
    machine: Hardware,
    listener: events.Listener,
    mixed_shapes: bool = False,
    notes: tuple[str, ...] = (),
    texts: TextLoad | None = None,
    pictures: PictureCounts | None = None,
) -> Plan:
    """Search for a setup that fits the machine. A model without a memory profile is first traced in a worker."""
    mode = starting_setup(job, base, machine).mode
    found = profile.find(job, base, mode)
    if found is None:
        run_alone(FitProfile(Setup(base.resolution).in_mode(mode), job, base), listener)
        found = profile.find(job, base, mode)
    assert found
    if emulates(machine, mode):
        notes += ('This card only emulates bf16, which is slow. Use precision = "auto".',)
    search = SetupSearch(job, base, machine, found, mixed_shapes, texts or TextLoad())
    search.pictures = pictures or PictureCounts()
    plan = best_plan(search, notes)
    plan.timed_seconds = _timed_seconds(plan)
    return plan


def _timed_seconds(plan: Plan) -> float | None:
    """Return what a step took in the job's own folder, if that was on such a card and with the same work to do."""
    try:
        record = read_record(Path(plan.job.output))
    except (UserError, OSError):
        return None
    if not record or record.plan.get("mixed_fp16", False) != plan.setup.mixed_fp16:
        return None
    now = {name: getattr(plan.setup, name) for name in _SETUP_THAT_SETS_THE_PACE}
    now["hardware"] = plan.hardware.name
    now |= plan.job.model_dump(mode="json", include=set(POLICIES.where(lambda policy: policy.pace)))
    then = record.job | record.plan
    if now["sources"] == "off" and not then.get("sources"):
        del now["sources"]
    if now.items() <= then.items():
        return record.plan.get("step_seconds")
    return None


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
