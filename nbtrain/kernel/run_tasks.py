"""What a `Run` asks of the warm worker: exports and samples."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core.errors import Fp16OverflowError, OutOfMemoryError, UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.job import POLICIES, Job
from nbtrain.core.methods import Layout
from nbtrain.data.captions import prompt_warnings
from nbtrain.kernel import local, warm_worker
from nbtrain.models.base import Base
from nbtrain.models.describe import describe, require_side
from nbtrain.models.fetch import fetch
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.search import starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record
from nbtrain.tasks import Embed, Export, Sample, SampleOrder

Drawing = Callable[[Setup, Job, Base, Path | None], Sample | Embed]
"""Makes a request, given the model to draw with and its LoRA file."""
_RAM_TO_SPARE_GIB = 1.5


class RunTasks:
    def __init__(
        self,
        run: Path,
        record: Record,
        model: str | os.PathLike[str] | None,
        device: str | None,
        memory_limit: float | str | None,
    ) -> None:
        self.run, self.record = run, record
        trained = Job(**record.job)
        self.job = trained.replace(
            **dict.fromkeys(POLICIES.where(lambda policy: policy.switch or policy.per_machine), "auto"),
            device=device or ("cpu" if trained.device == "cpu" else "auto"),
            memory_limit=trained.memory_limit if memory_limit is None else memory_limit,
            model=Job(model=model, images="none", output="none").anchored().model if model else trained.model,
            revision=None if model else record.base.revision,
            prediction_type="auto" if FAMILIES[record.base.family].fixed_prediction else record.base.prediction_type,
            init_lora=None,
            vae=record.base.pinned_vae or trained.vae,
        )

    def export(self, checkpoint: Checkpoint, layout: Layout, listener: events.Listener) -> None:
        setup = Setup(self.record.resolution, precision=self.record.plan["precision"])
        request = Export(setup, self.job, self.base, self.run, self.record, checkpoint, layout)
        if layout != "lora":
            warm_worker.release()  # a whole model needs the RAM
        warm_worker.run(request, listener)

    def sample(self, order: SampleOrder, weights: Entry | None, listener: events.Listener) -> list[str]:
        """`weights` is an export, or None for the base model."""
        paths: list[str] = []
        if self.job.training_method.has_frozen_base:
            for side in (order.width, order.height):
                require_side(side, self.base, "size")
            if order.negative_prompt and not self.base.takes_negative_prompt:
                raise UserError("This model's guidance is distilled, so it takes no negative prompt. Leave it out.")

        def collect(event: events.Event) -> None:
            paths.extend(event.paths if isinstance(event, events.Sampled) else [])
            listener(event)

        step, leg = (weights.step, weights.leg) if weights else (0, "")
        request = functools.partial(Sample, order=order.model_copy(update={"step": step}), run=self.run, leg=leg)
        prompts = (order.prompt, order.negative_prompt)
        self.draw(request, max(order.width, order.height), weights.path if weights else None, collect, prompts)
        return paths

    def draw(
        self,
        request: Drawing,
        side: int,
        weights: Path | None,
        listener: events.Listener,
        prompts: Iterable[str | None] = (),
    ) -> None:
        """Send a request that draws pictures, and again with a leaner setup if memory runs out."""
        job = self.job.replace(resolution=side)
        if weights and not job.training_method.has_frozen_base:
            job = job.replace(model=weights, vae=None)  # the export holds it
            base, lora = fetch(describe(job), job), None
        else:
            base, lora = self.base, weights
        for line in prompt_warnings(prompts, base, job):
            listener(events.Notice(line))
        machine = local.this_machine(job, base, self.record)
        local.require_gpu(job, base, machine)

        def attempt(machine: Hardware, **leaner: Any) -> None:
            plan = local.make_plan(job, base, machine, listener) if local.needs_plan(job, base, machine) else None
            setup = plan.setup if plan else starting_setup(job, base, machine)
            spare = machine.ram_gib - (plan.ram_gib if plan else 0) - _RAM_TO_SPARE_GIB
            warm_worker.run(request(replace(setup, text_ram_gib=max(0, spare), **leaner), job, base, lora), listener)

        try:
            attempt(machine)
        except OutOfMemoryError:
            listener(events.Recovered("Memory ran out while sampling; going on one picture at a time, in tiles."))
            try:
                attempt(machine, sample_batch=1, decode_tile=max(32, side // 32 * 8))
            except OutOfMemoryError as error:
                raise OutOfMemoryError(_too_large(job, side), error.details) from None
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


def _too_large(job: Job, side: int) -> str:
    start = f"Memory ran out while sampling at {side} px. Choose a smaller size, or"
    if job.memory_limit == "auto":
        return f"{start} close other programs that use the GPU."
    return (
        f"{start} lift the run's memory_limit of {job.memory_limit:g} GiB:"
        ' nbtrain.Run(run, memory_limit="auto"), or --memory-limit auto.'
    )
