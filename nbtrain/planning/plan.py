"""`Plan`: the planner's choice, with its predictions and reasons."""

from __future__ import annotations

import functools
import itertools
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
from nbtrain.planning.search import SetupSearch, starting_setup
from nbtrain.settings.job import POLICIES, Job

SWITCHES = POLICIES.where(lambda policy: policy.switch)
_RETREAT = 0.85
_CHOSEN_FOR_LEARNING = ("auto", "prodigy", "muon", "adafactor")


class Plan:
    """Shows itself as a table. Sizes are in GiB."""

    def __init__(self, planner: SetupSearch, notes: tuple[str, ...] = ()) -> None:
        self.planner, self.notes = planner, notes
        self.job, self.hardware, self.estimate = planner.job, planner.hardware, planner.estimate
        self.setup = planner.best()
        self.stages = {stage: size / GIB for stage, size in self.estimate.peaks(self.setup).items()}
        self.peak_gib = self.stages[Stage.TRAINING]
        """Tensor memory in a training step."""
        self.budget_gib = planner.budget / GIB
        """What tensors may take, once the CUDA context and fragmentation are allowed for."""
        self.ram_gib = self.estimate.ram(self.setup) / GIB
        self.disk_gib = self.estimate.disk(self.setup) / GIB
        self.download_gib = self.estimate.download() / GIB
        self.text_cache_gib = self.estimate.text_cache(self.setup) / GIB
        self.timed_seconds: float | None = None
        """Of a step, once the job has taken a few."""

    @property
    def step_seconds(self) -> float:
        return self.timed_seconds or self.estimate.step_seconds(self.setup, self.hardware)

    @property
    def minutes(self) -> float:
        """For all steps, and for the captions and class images if training has yet to begin."""
        stages = (self.estimate.text_seconds, self.estimate.class_image_seconds)
        before = 0 if self.timed_seconds else sum(seconds(self.setup, self.hardware) for seconds in stages)
        return (before + self.job.steps * self.step_seconds) / 60

    @property
    def duration(self) -> str:
        return "{}, {}".format(*explanation.duration(self))

    @property
    def fits(self) -> bool:
        return self.shortage is None

    @property
    def shortage(self) -> str | None:
        stage, peak = max(self.stages.items(), key=lambda item: item[1])
        if peak > self.budget_gib and (self.hardware.device == "cuda" or self.setup.memory_limit):
            return f"{stage} needs {peak:.3g} GiB, and there is room for {max(0, self.budget_gib):.3g}"
        if self.ram_gib > self.hardware.ram_gib:
            return f"it needs {self.ram_gib:.3g} GiB of RAM, and {self.hardware.ram_gib:.3g} are free"
        sizes = self.estimate.disk_needs(self.setup)
        for disk in self.hardware.disks:
            needs = {need: sizes[need] / GIB for need in disk.needs if sizes[need]}
            if (total := sum(needs.values())) > disk.free_gib:
                where = f"at {disk.folder}, mostly for {max(needs, key=needs.__getitem__)}"
                return f"it needs {total:.3g} GiB of disk {where}, and {disk.free_gib:.3g} are free"
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """The job's `auto` fields, resolved. They can be given back to a `Job`."""
        setup, share = self.setup, self.setup.gradient_checkpointing
        tiles = (setup.encode_tile, setup.decode_tile, setup.preview_tile)
        plain = ("device", "processes", "attention", "quantize", *(name for name in SWITCHES if hasattr(setup, name)))
        return {name: getattr(setup, name) for name in plain} | {
            "gradient_checkpointing": bool(share) if share in (0, 1) else round(share, 3),
            "vae_tiling": any(tiles),
            "memory_limit": setup.memory_limit or max(0.01, round(self.hardware.free_gib, 2)),
        }

    @property
    def reasons(self) -> dict[str, str]:
        return explanation.reasons(self)

    @functools.cached_property
    def nearest(self) -> dict[str, Any] | None:
        """For a job that does not fit: the smallest change to its settings that would."""
        retreats = () if self.fits else _retreats(self.job, self.setup.resolution, self.planner.base)
        return next(filter(self._fits_with, retreats), None)

    @property
    def nearest_job(self) -> Job | None:
        return self.job.replace(**self.nearest) if self.nearest else None

    @property
    def advice(self) -> str:
        return explanation.advice(self)

    @property
    def summary(self) -> str:
        return explanation.summary(self)

    @property
    def mirrored_gib(self) -> float:
        """What is copied to `output` in all, if the run is mirrored."""
        job, estimate, minutes = self.job, self.estimate, self.job.steps * self.step_seconds / 60
        if not is_mirrored(job):
            return 0.0
        if job.training_method.has_small_state:
            scheduled = job.steps // job.checkpoint_every if job.checkpoint_every else 0
            checkpoints = (1 + scheduled + minutes // job.checkpoint_minutes) * estimate.checkpoint(self.setup)
        else:
            checkpoints = (1 + minutes // self._mirror_minutes) * estimate.mirrored(self.setup)
        return (checkpoints + estimate.export() + estimate.class_images(self.setup)) / GIB

    @property
    def minutes_at_risk(self) -> float:
        """How much training a disconnect can lose, if the run's folder outlives it."""
        every = self.job.checkpoint_minutes
        less_often = not self.job.training_method.has_small_state and is_mirrored(self.job)
        if not less_often:
            return every
        # Drive may take until the next copy to upload a large one.
        return every * math.ceil(self._mirror_minutes / every) * (1 + self.estimate.has_large_mirror(self.setup))

    @property
    def _mirror_minutes(self) -> float:
        return mirror_minutes(self.estimate.has_large_mirror(self.setup))

    def after_running_out(self, stage: Stage) -> Plan | None:
        """The fastest plan that needs clearly less in `stage`, or else the leanest one; None if this is it."""
        stage = stage if stage in self.stages and stage not in INTERLUDES else Stage.TRAINING
        ceilings = {**self.planner.ceilings, stage: _RETREAT * self.stages[stage] * GIB}
        following = Plan(replace(self.planner, ceilings=ceilings))
        return following if following.stages[stage] < self.stages[stage] else None

    def to_json(self) -> dict[str, Any]:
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
            "text_cache_gib",
            "minutes",
            "duration",
            "mirrored_gib",
            "minutes_at_risk",
            "nearest",
            "advice",
        )
        return {name: getattr(self, name) for name in names} | {"hardware": self.hardware.name}

    def __repr__(self) -> str:
        return explanation.as_text(self)

    def _repr_html_(self) -> str:
        return explanation.as_table(self)

    def _fits_with(self, changes: dict[str, Any]) -> bool:
        if changes.get("quantize") == "nf4" and "bitsandbytes" in self.hardware.broken:
            return False
        job = self.job.replace(**changes)
        base = describe(job) if "model" in changes else self.planner.base
        found = profile.find(job, base, starting_setup(job, base, self.hardware).mode)
        return found is not None and Plan(replace(self.planner, job=job, base=base, profile=found, ceilings={})).fits


def _retreats(job: Job, resolution: int, base: Base) -> Iterator[dict[str, Any]]:
    """Changes to the job, mildest first: each alone, then all together, then a smaller size or model."""
    pinned = [name for name in (*SWITCHES, "memory_limit") if getattr(job, name) not in _CHOSEN_FOR_LEARNING]
    yield from ({name: "auto"} for name in pinned)
    steps: list[dict[str, Any]] = [dict.fromkeys(pinned, "auto")]
    has_fixed_text = any(part_of(name) != base.spec.denoiser for name in base.adapters)
    steps += [{"ema": False}] if job.ema else []
    steps += [{"train_text_encoder": False}] if job.train_text_encoder and not has_fixed_text else []
    if job.training_method.lighter:
        yield from filter(None, steps)
        yield from _with_adafactor(job, steps)
        lighter = {"method": job.training_method.lighter} | (
            {"optimizer": "auto"} if job.optimizer == "adafactor" else {}
        )
        steps += [] if base.is_widened else [lighter]
    elif job.rank > 16 and not job.init_lora:
        steps.append({"rank": 16})
    quantised: list[dict[str, Any]] = (
        [{}, {"quantize": "nf4"}] if job.quantize == "none" and not base.is_widened else [{}]
    )
    yield from filter(None, [*steps, *quantised] if job.training_method.has_frozen_base else steps)
    together = {name: value for changes in steps for name, value in changes.items()}
    multiple = base.size_multiple
    sides = [resolution * eighths // 8 // multiple * multiple for eighths in (7, 6, 5, 4) if resolution >= 32]
    for size, storage in itertools.product([{}, *({"resolution": side} for side in sides)], quantised):
        yield together | size | storage
    if base.is_full_size and job.model != "sd15" and not (job.init_lora or job.has_pairs):
        yield together | {"model": "sd15", "resolution": 512}


def _with_adafactor(job: Job, steps: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Alone, and then with more and more of the other `steps`."""
    changes: dict[str, Any] = {} if job.optimizer == "adafactor" else {"optimizer": "adafactor"}
    for step in steps if job.processes in ("auto", 1) else []:
        changes = step | changes
        yield changes
