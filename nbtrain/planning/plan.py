"""`Plan`: the planner's choice, with its predictions and reasons."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nbtrain.core.files import GIB
from nbtrain.events import INTERLUDES, Stage
from nbtrain.loras.shapes import part_of
from nbtrain.mirroring.mirror import is_mirrored, mirror_minutes
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.planning import explanation, profile
from nbtrain.planning.search import SetupSearch, quantize_choices, starting_setup
from nbtrain.planning.times import Wait, preparation_seconds, training_seconds
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.time_budget import TimeBudget

SWITCHES = POLICIES.where(lambda policy: policy.switch)
# After a stage runs out of memory, the next plan may take this share of its predicted peak.
_SHARE_AFTER_RUNNING_OUT = 0.85
# Optimizers that are chosen for how they learn, and so are not reset to `auto` to save memory.
_CHOSEN_FOR_LEARNING = ("prodigy", "muon", "adafactor")


class Plan:
    """The fastest way to run a job on some hardware, with its predicted memory, disk space and time.

    `nbtrain.plan` makes one. It prints as a table, and sizes are in GiB. If `fits` is False, `advice` says what to
    change.
    """

    def __init__(self, planner: SetupSearch, notes: tuple[str, ...] = ()) -> None:
        self.planner = planner
        self.notes = notes
        """Remarks that are shown above the table."""
        self.job = planner.job
        self.hardware = planner.hardware
        self.estimate = planner.estimate
        self.setup = planner.best()
        self.stages = {stage: size / GIB for stage, size in self.estimate.peaks(self.setup).items()}
        """The peak of tensor memory in each of the job's stages."""
        self.peak_gib = self.stages[Stage.TRAINING]
        """The peak of tensor memory in a training step."""
        self.budget_gib = planner.budget / GIB
        """What tensors may take, once the CUDA context and fragmentation are allowed for."""
        self.ram_gib = self.estimate.ram(self.setup) / GIB
        """The peak of host RAM."""
        self.disk_gib = self.estimate.disk(self.setup) / GIB
        """The disk space for the download, the caches and the run."""
        self.download_gib = self.estimate.download() / GIB
        """The size of the base model's download."""
        self.files = explanation.files(self.estimate.base)
        """Where each part of a transformer comes from, in words."""
        self.text_cache_gib = self.estimate.text_cache(self.setup) / GIB
        """The disk space for the encoded captions."""
        self.timed_seconds: float | None = None
        """The measured time of a step, once the job has taken a few."""
        self.time_budget: TimeBudget | None = None
        """The `minutes` that the job's steps were chosen to fill, if they have yet to be timed."""
        self.quicker: dict[str, Any] | None = None
        """If those minutes are too few for a usable result: a change of settings for which they are enough."""

    @property
    def step_seconds(self) -> float:
        """Return the seconds that a step takes: measured if the job has run, and otherwise estimated."""
        return self.timed_seconds or self.estimate.step_seconds(self.setup, self.hardware)

    @property
    def times(self) -> dict[Wait, float]:
        """Return the minutes of each part of the job, from the install to the export."""
        return self.times_for(self.job.steps)

    def times_for(self, steps: int) -> dict[Wait, float]:
        """Return the minutes of each part of the job if it had this many steps."""
        seconds = preparation_seconds(self.estimate, self.setup, self.hardware, self.planner.pictures)
        if self.timed_seconds:  # the job has run here, so these are in the cache
            seconds |= {Wait.ENCODING: 0.0, Wait.CLASS_IMAGES: 0.0}
        seconds |= training_seconds(self.estimate, self.setup, self.hardware, steps, self.step_seconds)
        return {wait: amount / 60 for wait, amount in seconds.items()}

    @property
    def minutes(self) -> float:
        """Return the minutes from Run All to the file, which is the sum of `times`."""
        return sum(self.times.values())

    @property
    def duration(self) -> str:
        """Return the expected time in words, which also say whether it is estimated or measured."""
        time, remark = explanation.duration(self)
        return f"{time}, {remark}"

    @property
    def fits(self) -> bool:
        """Return whether the job fits in the device's memory, in RAM and on the disks."""
        return self.shortage is None

    @property
    def shortage(self) -> str | None:
        """Return, in words, the first resource that the job lacks and by how much, or None if it fits."""
        return self._memory_shortage() or self._disk_shortage()

    def _memory_shortage(self) -> str | None:
        stage, peak = max(self.stages.items(), key=lambda item: item[1])
        if peak > self.budget_gib and (self.hardware.device == "cuda" or self.setup.memory_limit):
            return f"{stage} needs {peak:.3g} GiB, and there is room for {max(0, self.budget_gib):.3g}"
        if self.ram_gib > self.hardware.ram_gib:
            return f"it needs {self.ram_gib:.3g} GiB of RAM, and {self.hardware.ram_gib:.3g} are free"
        return None

    def _disk_shortage(self) -> str | None:
        sizes = self.estimate.disk_needs(self.setup)
        for disk in self.hardware.disks:
            needs = {need: sizes[need] / GIB for need in disk.needs if sizes[need]}
            total = sum(needs.values())
            if total > disk.free_gib:
                where = f"at {disk.folder}, mostly for {max(needs, key=needs.__getitem__)}"
                return f"it needs {total:.3g} GiB of disk {where}, and {disk.free_gib:.3g} are free"
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """Return the values chosen for the job's `auto` settings. They can be passed to `Job.replace`."""
        setup = self.setup
        settings = {}
        for name in ("device", "processes", "attention", "quantize", *SWITCHES):
            if hasattr(setup, name):
                settings[name] = getattr(setup, name)
        share = setup.gradient_checkpointing
        if share in (0, 1):
            settings["gradient_checkpointing"] = bool(share)
        else:
            settings["gradient_checkpointing"] = round(share, 3)
        settings["vae_tiling"] = any((setup.encode_tile, setup.decode_tile, setup.preview_tile))
        settings["memory_limit"] = setup.memory_limit or max(0.01, round(self.hardware.free_gib, 2))
        return settings

    @property
    def reasons(self) -> dict[str, str]:
        """Return the reason for each of the plan's choices, by setting."""
        return explanation.reasons(self)

    @functools.cached_property
    def nearest(self) -> dict[str, Any] | None:
        """Return the smallest change of settings that makes the job fit, or None if it fits already or none does."""
        if self.fits:
            return None
        for changes in _ways_to_shrink(self.job, self.setup.resolution, self.planner.base):
            changed = self.with_changes(changes)
            if changed and changed.fits:
                return changes
        return None

    @property
    def nearest_job(self) -> Job | None:
        """Return the job with the changes in `nearest`, or None if there are none."""
        if not self.nearest:
            return None
        return self.job.replace(**self.nearest)

    @property
    def advice(self) -> str:
        """Return a message that says whether the job fits and, if it does not, what to change."""
        return explanation.advice(self)

    @property
    def summary(self) -> str:
        """Return the hardware and the plan's main choices on one line."""
        return explanation.summary(self)

    @property
    def mirrored_gib(self) -> float:
        """Return how much is copied to `output` over the whole run, or 0 if the run is not mirrored."""
        job = self.job
        estimate = self.estimate
        minutes = job.steps * self.step_seconds / 60
        if not is_mirrored(job):
            return 0.0
        if job.training_method.has_small_state:
            scheduled = 0
            if job.checkpoint_every:
                scheduled = job.steps // job.checkpoint_every
            checkpoints = (1 + scheduled + minutes // job.checkpoint_minutes) * estimate.checkpoint(self.setup)
        else:
            checkpoints = (1 + minutes // self._mirror_minutes) * estimate.mirrored(self.setup)
        return (checkpoints + estimate.export() + estimate.class_images(self.setup)) / GIB

    @property
    def minutes_at_risk(self) -> float:
        """Return the most minutes of training that a disconnect can lose, provided that the run's folder survives."""
        every = self.job.checkpoint_minutes
        if self.job.training_method.has_small_state or not is_mirrored(self.job):
            return every
        # A full model is mirrored at only some of its checkpoints.
        minutes = every * math.ceil(self._mirror_minutes / every)
        if self.estimate.has_large_mirror(self.setup):
            minutes *= 2  # Drive may take until the next copy to upload a large one
        return minutes

    @property
    def _mirror_minutes(self) -> float:
        return mirror_minutes(self.estimate.has_large_mirror(self.setup))

    def after_running_out(self, stage: Stage) -> Plan | None:
        """Return the plan to try after running out of memory in `stage`, or None if this one is the leanest.

        That is the fastest plan that needs clearly less in that stage, or else the leanest one.
        """
        if stage not in self.stages or stage in INTERLUDES:
            stage = Stage.TRAINING
        ceilings = {**self.planner.ceilings, stage: _SHARE_AFTER_RUNNING_OUT * self.stages[stage] * GIB}
        following = Plan(replace(self.planner, ceilings=ceilings))
        if following.stages[stage] < self.stages[stage]:
            return following
        return None

    def to_json(self) -> dict[str, Any]:
        """Return the plan's figures, settings and advice as the dict that `nbtrain plan --json` prints."""
        names = (
            "fits",
            "peak_gib",
            "ram_gib",
            "settings",
            "reasons",
            "stages",
            "budget_gib",
            "disk_gib",
            "download_gib",
            "files",
            "text_cache_gib",
            "minutes",
            "times",
            "duration",
            "mirrored_gib",
            "minutes_at_risk",
            "nearest",
            "advice",
            "quicker",
            "notes",
        )
        return {name: getattr(self, name) for name in names} | {"hardware": self.hardware.name, "steps": self.job.steps}

    def __repr__(self) -> str:
        return explanation.as_text(self)

    def _repr_html_(self) -> str:
        return explanation.as_table(self)

    def with_changes(self, changes: dict[str, Any]) -> Plan | None:
        """Return the plan for the job with these settings, or None if its model would first have to be traced."""
        job = self.job.replace(**changes)
        base = self.planner.base
        if "model" in changes:
            base = describe(job)
        found = profile.find(job, base, starting_setup(job, base, self.hardware).mode)
        if found is None:
            return None
        return best_plan(replace(self.planner, job=job, base=base, profile=found, ceilings={}, quantize=None))


def best_plan(planner: SetupSearch, notes: tuple[str, ...] = ()) -> Plan:
    """Return the plan that quantises the model least and still fits in memory, or else the leanest one."""
    for quantize in quantize_choices(planner.job, planner.base, planner.hardware):
        plan = Plan(replace(planner, quantize=quantize), notes)
        if plan._memory_shortage() is None:
            break
    return plan


def _ways_to_shrink(job: Job, resolution: int, base: Base) -> Iterator[dict[str, Any]]:
    """Yield changes that may make a job fit, mildest first: each alone, then all together, then a smaller size."""
    method = job.training_method
    unpinned = {}
    for name in (*SWITCHES, "memory_limit"):
        if getattr(job, name) not in ("auto", *_CHOSEN_FOR_LEARNING):
            unpinned[name] = "auto"
            yield {name: "auto"}

    savings: list[dict[str, Any]] = [unpinned]
    if job.ema:
        savings.append({"ema": False})
    starts_with_text_adapters = any(part_of(name) != base.spec.denoiser for name in base.adapters)
    if job.train_text_encoder and not starts_with_text_adapters:
        savings.append({"train_text_encoder": False})
    if method.lighter:
        # Try everything that keeps the user's method before proposing a lighter one.
        yield from filter(None, savings)
        yield from _with_adafactor(job, savings)
        lighter = {"method": method.lighter}
        if job.optimizer == "adafactor":
            lighter["optimizer"] = "auto"
        if not base.is_widened:
            savings.append(lighter)
    elif job.rank > 16 and not job.init_lora and method.adapts_layers:
        savings.append({"rank": 16})
    yield from filter(None, savings)

    can_quantise = job.quantize in ("none", "stored") and not base.is_widened
    if can_quantise and method.has_frozen_base:
        yield {"quantize": "auto"}

    together: dict[str, Any] = {}
    for saving in savings:
        together |= saving
    for size in [{}, *smaller_sizes(resolution, base)]:
        yield together | size
        if can_quantise:
            yield together | size | {"quantize": "auto"}
    for model in smaller_models(job, base):
        yield together | model


def smaller_sizes(resolution: int, base: Base) -> Iterator[dict[str, Any]]:
    """Yield changes to a lower resolution, down to half of this one."""
    if resolution >= 32:
        for eighths in (7, 6, 5, 4):
            side = resolution * eighths // 8
            yield {"resolution": side - side % base.size_multiple}


def smaller_models(job: Job, base: Base) -> Iterator[dict[str, Any]]:
    """Yield a change to the smallest real model, unless the job has that one or is tied to its own."""
    is_tied_to_model = job.init_lora or job.text_encoder or job.objective.takes_source
    if base.is_full_size and job.model != "sd15" and not is_tied_to_model:
        yield {"model": "sd15", "resolution": 512}


def _with_adafactor(job: Job, savings: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a switch to Adafactor together with more and more of the other `savings`."""
    if job.processes not in ("auto", 1):
        return
    changes: dict[str, Any] = {}
    if job.optimizer != "adafactor":
        changes["optimizer"] = "adafactor"
    for saving in savings:
        changes = saving | changes
        yield changes
