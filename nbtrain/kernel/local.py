"""What this machine has to offer a job: its hardware, a profile of the model, and the pace of earlier steps."""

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
from nbtrain.planning import disks, hardware, profile
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.plan import Plan
from nbtrain.planning.search import SetupSearch, emulates, starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.resolving.resolved import Resolved
from nbtrain.runs.record import Record, read_record
from nbtrain.settings.fast_recipe import USUAL_PHOTOS
from nbtrain.settings.job import POLICIES, Job
from nbtrain.tasks import FitProfile

_SETUP_THAT_SETS_THE_PACE = ("resolution", "precision", "processes", "micro_batch", "gradient_checkpointing")


def this_machine(job: Job, base: Base, failed_modes: Set[str] = frozenset()) -> Hardware:
    """A model does not try a mode of fp16 again in which it has failed."""
    processes = 1 if job.processes == "auto" else job.processes
    if processes > 1 and hosts.on_windows() and not hosts.launched_processes():
        raise UserError(f"processes is {processes}, but Windows can start only one. Leave processes out, or use WSL.")
    if job.optimizer == "adafactor" and (hosts.launched_processes() or 1) > 1:
        raise UserError("adafactor trains on one card. Start the job without torchrun, or leave optimizer out.")
    found = hardware.probe(job.device, processes)
    missing = {package for package in ("bitsandbytes", "xformers") if not _is_installed(package)}
    # Under torchrun a job cannot move to another mode, so it starts in the one that holds.
    missing |= {*failed_modes, *([hardware.PLAIN_FP16] if hosts.launched_processes() else [])}
    return replace(
        found,
        # An idle sampling worker is released before anything else starts.
        free_gib=found.free_gib + warm_worker.held_gib(),
        ram_gib=found.ram_gib + warm_worker.ram_gib(),
        disks=disks.probe(job, base),
        broken=found.broken | missing,
        count=hosts.launched_processes() or found.count,
    )


def failed_modes(record: Record | None) -> set[str]:
    plan = record.plan if record else {}
    return {mode for mode, key in ((hardware.PLAIN_FP16, "mixed_fp16"), ("fp16", "overflowed")) if plan.get(key)}


def lacks_gpu(job: Job, base: Base, machine: Hardware) -> bool:
    return base.is_full_size and machine.device == "cpu" and job.device != "cpu"


def require_gpu(job: Job, base: Base, machine: Hardware) -> None:
    if lacks_gpu(job, base, machine):
        raise UserError(
            f"{job.model} is a full-size model, and no GPU was found. {hardware.NO_GPU_ADVICE} To run on the CPU all"
            ' the same, at about a minute a step, set device = "cpu". To try nbtrain out, use model = "practice".'
        )


def prepare_trackers(job: Job) -> None:
    """Refuse one that is missing, and read the others' keys for the worker, which cannot ask Colab."""
    for name in job.trackers:
        if not _is_installed(name):
            raise UserError(
                f"The tracker {name} is not installed. Run `pip install {name}`, or take it out of trackers."
            )
        if name in credentials.TRACKER_KEYS:
            credentials.secret(credentials.TRACKER_KEYS[name], fresh=True)


def needs_plan(job: Job, base: Base, machine: Hardware) -> bool:
    """A small model on a CPU without a limit fits as it is, so an unknown one is not worth a trace."""
    at_risk = machine.device != "cpu" or job.memory_limit != "auto" or base.is_full_size
    return at_risk or profile.find(job, base, starting_setup(job, base, machine).mode) is not None


def plan_of(resolved: Resolved, machine: Hardware, listener: events.Listener, notes: tuple[str, ...] = ()) -> Plan:
    """Return the plan for a resolved job, with the shapes and the captions of its photos."""
    captions = [photo.captions for photo in resolved.data.photos] or None
    texts = text_load(resolved.job, resolved.base, captions)
    return make_plan(resolved.job, resolved.base, machine, listener, resolved.has_mixed_shapes, notes, texts)


def plan_for_card(resolved: Resolved, gpu: str | float | None, listener: events.Listener) -> Plan:
    """Return the plan for `gpu`, or else for this machine, with notes on the job's settings."""
    job, base = resolved.job, resolved.base
    notes = [finding.message for finding in resolved.about_settings if finding.level is not Level.ERROR]
    if not resolved.data.photos and "steps" in resolved.defaults:
        notes.append(f"The steps follow the number of photos, and this plan is for {USUAL_PHOTOS}.")
    if gpu is not None:
        return plan_of(resolved, hardware.named(gpu), listener, tuple(notes))
    machine = this_machine(job.replace(device="auto") if job.device == "cuda" else job, base)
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
) -> Plan:
    mode = starting_setup(job, base, machine).mode
    found = profile.find(job, base, mode)
    if found is None:
        run_alone(FitProfile(Setup(base.resolution).in_mode(mode), job, base), listener)
        found = profile.find(job, base, mode)
    assert found
    if emulates(machine, mode):
        notes += ('This card only emulates bf16, which is slow. Use precision = "auto".',)
    plan = Plan(SetupSearch(job, base, machine, found, mixed_shapes, texts or TextLoad()), notes)
    plan.timed_seconds = _timed_seconds(plan)
    return plan


def _timed_seconds(plan: Plan) -> float | None:
    """What a step took in the job's own folder, if that was on such a card with the same work to do."""
    try:
        run = read_record(Path(plan.job.output))
    except (UserError, OSError):
        return None
    now = {"hardware": plan.hardware.name} | {name: getattr(plan.setup, name) for name in _SETUP_THAT_SETS_THE_PACE}
    now |= plan.job.model_dump(mode="json", include=set(POLICIES.where(lambda policy: policy.pace)))
    if not run or run.plan.get("mixed_fp16", False) != plan.setup.mixed_fp16:
        return None
    then = run.job | run.plan
    if now["sources"] == "off" and not then.get("sources"):
        del now["sources"]
    return run.plan.get("step_seconds") if now.items() <= then.items() else None


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
