"""`Plan`: the planner's choice, with its predictions and reasons."""

from __future__ import annotations

import functools
import html
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nbtrain.files import GIB
from nbtrain.job import Job
from nbtrain.memory import profile
from nbtrain.memory.planner import Planner, starting_setup
from nbtrain.models.describe import describe
from nbtrain.results.mirror import FULL_MIRROR_MINUTES, is_mirrored

SWITCHES = (
    "precision",
    "optimizer",
    "gradient_checkpointing",
    "micro_batch",
    "offload_optimizer",
    "offload_ema",
    "shard_optimizer",
    "vae_tiling",
)
_RETREAT = 0.85


class Plan:
    """Shows itself as a table. Sizes are in GiB."""

    def __init__(self, planner: Planner, notes: tuple[str, ...] = ()) -> None:
        self.planner, self.notes = planner, notes
        self.job, self.hardware, self.estimate = planner.job, planner.hardware, planner.estimate
        self.setup = planner.best()
        self.stages = {stage: size / GIB for stage, size in self.estimate.peaks(self.setup).items()}
        self.peak_gib = self.stages["training"]
        """Tensor memory in a training step."""
        self.budget_gib = planner.budget / GIB
        """What tensors may take, once the CUDA context and fragmentation are allowed for."""
        self.ram_gib = self.estimate.ram(self.setup) / GIB
        self.disk_gib = self.estimate.disk(self.setup) / GIB
        self.download_gib = self.estimate.download() / GIB
        self.step_seconds = self.estimate.step_seconds(self.setup, self.hardware)
        self.minutes = (
            self.job.steps * self.step_seconds + self.estimate.class_image_seconds(self.setup, self.hardware)
        ) / 60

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
        if self.disk_gib > self.hardware.disk_gib:
            return f"it needs {self.disk_gib:.3g} GiB of disk, and {self.hardware.disk_gib:.3g} are free"
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """The job's `auto` fields, resolved. They can be given back to a `Job`."""
        setup, share = self.setup, self.setup.gradient_checkpointing
        plain = (
            "device",
            "processes",
            "precision",
            "optimizer",
            "attention",
            "micro_batch",
            "offload_optimizer",
            "offload_ema",
            "shard_optimizer",
        )
        return {name: getattr(setup, name) for name in plain} | {
            "gradient_checkpointing": bool(share) if share in (0, 1) else round(share, 3),
            "vae_tiling": bool(setup.encode_tile or setup.decode_tile or setup.preview_tile),
            "memory_limit": setup.memory_limit or max(0.01, round(self.hardware.free_gib, 2)),
        }

    @property
    def reasons(self) -> dict[str, str]:
        setup, blocks = self.setup, self.estimate.blocks
        passes = math.ceil(self.estimate.images / setup.micro_batch)
        precisions = {
            "fp16": "with loss scaling: the card has no bf16",
            "bf16": "the card supports it",
            "fp32": "half precision gains nothing here",
        }
        optimizers = {
            "prodigy": "",
            "adamw": "exact, with 32-bit state",
            "adamw8bit": "a quarter of the state",
            "paged_adamw8bit": "8-bit state that makes way when memory is short",
        }
        recomputed = f"{round(setup.gradient_checkpointing * blocks)} of {blocks} blocks are recomputed, to fit"
        why = {
            "precision": precisions[setup.precision],
            "optimizer": optimizers[setup.optimizer],
            "gradient_checkpointing": (
                recomputed if setup.gradient_checkpointing else "it fits without, which is faster"
            ),
            "micro_batch": f"{passes} pass{'es' * (passes > 1)} for each update",
            **{
                name: "to fit"
                for name in ("offload_optimizer", "offload_ema", "shard_optimizer", "vae_tiling")
                if self.settings[name]
            },
        }
        return {name: reason if getattr(self.job, name) == "auto" else "set in the job" for name, reason in why.items()}

    @functools.cached_property
    def nearest(self) -> dict[str, Any] | None:
        """For a job that does not fit: the smallest change to its settings that would."""
        return None if self.fits else next((changes for changes in self._retreats() if self._fits_with(changes)), None)

    @property
    def nearest_job(self) -> Job | None:
        return self.job.replace(**self.nearest) if self.nearest else None

    @property
    def advice(self) -> str:
        if self.fits:
            return f"It fits on the {self.hardware.name}."
        changes = ", ".join(f"{name} = {_toml(value)}" for name, value in (self.nearest or {}).items())
        way_out = (
            f"The nearest job that fits has {changes}." if changes else "Free some room, or choose a smaller model."
        )
        return f"This job does not fit on the {self.hardware.name}: {self.shortage}. {way_out}"

    @property
    def summary(self) -> str:
        setup = self.setup
        where = f"{setup.processes} x {self.hardware.name}" if setup.processes > 1 else self.hardware.name
        return f"{where}: " + ", ".join(
            [
                setup.precision,
                setup.optimizer,
                *(f"{name} = {_toml(self.settings[name])}" for name in SWITCHES[2:] if self.settings[name]),
            ]
        )

    @property
    def mirrored_gib(self) -> float:
        """What is copied to `output` in all, if the run is mirrored."""
        job, estimate, minutes = self.job, self.estimate, self.job.steps * self.step_seconds / 60
        if job.method == "lora":
            saves = (
                1
                + minutes // job.checkpoint_minutes
                + (job.steps // job.checkpoint_every if job.checkpoint_every else 0)
            )
            checkpoints = saves * estimate.checkpoint(self.setup)
        else:
            checkpoints = (1 + minutes // FULL_MIRROR_MINUTES) * 2 * estimate.trainable * (1 + job.ema)
        return (checkpoints + estimate.export() + estimate.class_images(self.setup)) / GIB * is_mirrored(job)

    @property
    def minutes_at_risk(self) -> float:
        """How much training a disconnect can lose, if the run's folder outlives it."""
        every = self.job.checkpoint_minutes
        return (
            every * math.ceil(FULL_MIRROR_MINUTES / every)
            if self.job.method == "full" and is_mirrored(self.job)
            else every
        )

    def after_running_out(self, stage: str) -> Plan | None:
        """The fastest plan that needs clearly less in `stage`, or else the leanest one; None if this is it."""
        stage = stage if stage in self.stages and stage not in ("previews", "saving") else "training"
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
            "minutes",
            "mirrored_gib",
            "minutes_at_risk",
            "nearest",
            "advice",
        )
        return {name: getattr(self, name) for name in names} | {"hardware": self.hardware.name}

    def rows(self) -> list[tuple[str, str, str]]:
        rows = [(name, _toml(self.settings[name]).strip('"'), reason) for name, reason in self.reasons.items()]
        rows += [(stage, f"{peak:.2f} GiB", f"of {self.budget_gib:.2f}") for stage, peak in self.stages.items()]
        rows += [
            ("host RAM", f"{self.ram_gib:.1f} GiB", f"of {self.hardware.ram_gib:.1f}"),
            (
                "disk",
                f"{self.disk_gib:.1f} GiB",
                f"including a download of {self.download_gib:.1f}" if self.download_gib else "",
            ),
            ("time", f"{max(1, round(self.minutes))} min", "a rough estimate, until the first steps are timed"),
            (
                "a disconnect loses",
                f"{self.minutes_at_risk:g} min",
                "at most, if the output folder outlives the machine",
            ),
        ]
        return rows + [("mirrored", f"{self.mirrored_gib:.2f} GiB", "copied to the output folder in all")] * bool(
            self.mirrored_gib
        )

    def __repr__(self) -> str:
        return "\n".join(
            [*self.notes, self.advice, *(f"  {name:<24}{value:<17}{why}".rstrip() for name, value, why in self.rows())]
        )

    def _repr_html_(self) -> str:
        rows = ["".join(f'<td style="text-align:left">{html.escape(cell)}</td>' for cell in row) for row in self.rows()]
        heading = html.escape(" ".join([*self.notes, self.advice]))
        return f"<p>{heading}</p><table><tr>{'</tr><tr>'.join(rows)}</tr></table>"

    def _retreats(self) -> Iterator[dict[str, Any]]:
        """Changes to the job, mildest first: each alone, then all together, then at lower resolutions."""
        job = self.job
        milder: list[dict[str, Any]] = [
            {name: "auto" for name in (*SWITCHES, "memory_limit") if getattr(job, name) not in ("auto", "prodigy")}
        ]
        milder += [{name: False} for name in ("ema", "train_text_encoder") if getattr(job, name)]
        milder += [{"method": "lora"} if job.method == "full" else {"rank": 16} if job.rank > 16 else {}]
        yield from ({name: "auto"} for name in milder[0])
        yield from filter(None, milder)
        together = {name: value for changes in milder for name, value in changes.items()}
        yield together
        yield from (
            together | {"resolution": self.setup.resolution * eighths // 64 * 8}
            for eighths in (7, 6, 5, 4)
            if self.setup.resolution >= 32
        )
        if job.model != "sd15" and self.planner.base.is_full_size:
            yield together | {"model": "sd15", "resolution": 512}

    def _fits_with(self, changes: dict[str, Any]) -> bool:
        job = self.job.replace(**changes)
        base = describe(job) if "model" in changes else self.planner.base
        found = profile.find(job, base, starting_setup(job, base, self.hardware).precision)
        return found is not None and Plan(Planner(job, base, self.hardware, found, self.planner.mixed_shapes)).fits


def _toml(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else str(value).lower()
