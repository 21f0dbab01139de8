"""What a `Run` sends to the standby worker: exports and samples. Imports no torch."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core.errors import Fp16OverflowError, OutOfMemoryError, UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.job import Job
from nbtrain.kernel import local, warm_worker
from nbtrain.models.base import Base
from nbtrain.models.describe import describe, require_side
from nbtrain.models.fetch import fetch
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.plan import SWITCHES
from nbtrain.planning.search import starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.runs.record import Layout, Record
from nbtrain.tasks import Errand, SampleOrder, Task


class RunTasks:
    def __init__(self, run: Path, record: Record, model: str | os.PathLike[str] | None, device: str | None) -> None:
        self.run, self.record = run, record
        trained = Job(**record.job)
        # The run may be on another machine by now, so its memory switches no longer apply.
        self.job = trained.replace(
            **dict.fromkeys((*SWITCHES, "processes", "attention", "memory_limit"), "auto"),
            device=device or ("cpu" if trained.device == "cpu" else "auto"),
            model=Job(model=model, images="none", output="none").anchored().model if model else trained.model,
            revision=None if model else record.base.revision,
            prediction_type="auto" if FAMILIES[record.base.family].prediction_type else record.base.prediction_type,
            init_lora=None,
        )

    def export(self, step: int, layout: Layout, listener: events.Listener) -> None:
        errand = Errand(
            self.job, self.base, Setup(self.record.resolution, precision=self.record.plan["precision"]), self.run
        )
        if layout != "lora":
            warm_worker.release()  # a whole model needs the RAM
        warm_worker.run(Task("nbtrain.worker.export.checkpoint:export_step", (errand, step, layout)), listener)

    def sample(self, order: SampleOrder, weights: Path | None, listener: events.Listener) -> list[str]:
        """`weights` is an exported file or folder, or None for the base model."""
        paths: list[str] = []
        if self.job.method == "lora":
            for side in (order.width, order.height):
                require_side(side, self.base, "size")
            if order.negative_prompt and not self.base.takes_negative_prompt:
                raise UserError("This model's guidance is distilled, so it takes no negative prompt. Leave it out.")

        def collect(event: events.Event) -> None:
            paths.extend(event.paths if isinstance(event, events.Sampled) else [])
            listener(event)

        self.generate(
            "nbtrain.worker.inference.sampling:sample", max(order.width, order.height), weights, (order,), collect
        )
        return paths

    def generate(
        self, function: str, side: int, weights: Path | None, more: tuple[Any, ...], listener: events.Listener
    ) -> None:
        """Run a task that draws pictures, with a leaner setup if memory runs out."""
        job = self.job.replace(resolution=side)
        if weights and job.method == "full":
            job = job.replace(model=weights)
            base, lora = fetch(describe(job), job), None
        else:
            base, lora = self.base, weights
        machine = local.this_machine(job, base, self.record)
        local.require_gpu(job, base, machine)

        def attempt(machine: Hardware, **leaner: Any) -> None:
            planned = local.needs_plan(job, base, machine)
            plan = local.make_plan(job, base, machine, listener) if planned else None
            setup = replace(plan.setup if plan else starting_setup(job, base, machine), **leaner)
            warm_worker.run(Task(function, (Errand(job, base, setup, self.run), lora, *more)), listener)

        try:
            attempt(machine)
        except OutOfMemoryError:
            listener(events.Recovered("Memory ran out while sampling; going on one picture at a time, in tiles."))
            attempt(machine, sample_batch=1, decode_tile=max(32, side // 32 * 8))
        except Fp16OverflowError as error:
            listener(events.Recovered(f"{error}; going on in fp32."))
            self.record.plan["overflowed"] = True
            attempt(replace(machine, broken=machine.broken | {"fp16"}))

    def duration(self, pictures: int) -> str:
        """Roughly how long drawing takes on this machine, in words."""
        machine = local.this_machine(self.job, self.base)
        if not local.needs_plan(self.job, self.base, machine):
            return "a moment"
        plan = local.make_plan(
            self.job.replace(resolution=self.record.resolution), self.base, machine, lambda event: None
        )
        return f"roughly {max(1, round(pictures * plan.estimate.picture_seconds(plan.setup, machine) / 60))} min"

    @functools.cached_property
    def base(self) -> Base:
        model = self.job.model
        if os.path.isabs(model) and not os.path.exists(model):
            raise UserError(
                f"This run's base model is no longer at {model}. Say where it is: nbtrain.Run(run, model=...), or"
                " --model."
            )
        base = fetch(describe(self.job), self.job)
        if base.family != self.record.base.family:
            raise UserError(
                f"This run was trained on the {self.record.base.family} family, and {model} is {base.family}."
                " Give its own base."
            )
        return base
