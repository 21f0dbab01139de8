"""`Drawer`: has the warm worker draw pictures, for a run or for a bare LoRA."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import TypeAdapter, ValidationError

from nbtrain import events
from nbtrain.core.errors import Fp16OverflowError, OutOfMemoryError, UserError
from nbtrain.core.remedies import Remedy
from nbtrain.core.secrets import refuse_tokens
from nbtrain.data.images import buckets
from nbtrain.data.images.source_picture import Picture, read_source, result_size, size_remark
from nbtrain.data.tokens import prompt_warnings
from nbtrain.kernel import local, warm_worker
from nbtrain.loras.stacks import Stack, named, open_stack, shapes_of
from nbtrain.models.base import Base
from nbtrain.models.describe import describe, require_side
from nbtrain.models.fetch import fetch
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.search import after_overflow, starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job
from nbtrain.tasks import Embed, Sample, SampleOrder, Side

Drawing = Callable[[Setup, Job, Base, Stack], Sample | Embed]
"""Makes a request, given the model to draw with and its LoRAs."""
_RAM_TO_SPARE_GIB = 1.5
_SIDE: TypeAdapter[int] = TypeAdapter(Side)


class Drawer:
    def __init__(self, job: Job, resolution: int, failed_modes: Iterable[str] = ()) -> None:
        self.job, self.resolution, self.failed_modes = job, resolution, set(failed_modes)

    @functools.cached_property
    def base(self) -> Base:
        return fetch(describe(self.job), self.job)

    @property
    def size_multiple(self) -> int:
        return self.base.size_multiple

    def order(
        self,
        size: Any,
        steps: int | None,
        guidance: float | None,
        further: Stack,
        source: Picture | None = None,
        **rest: Any,
    ) -> SampleOrder:
        """What is None follows the job."""
        refuse_tokens({"size": size})
        width, height = _sides(size or self.resolution)
        order = SampleOrder.checked(
            width=width,
            height=height,
            steps=self.job.sample_steps if steps is None else steps,
            guidance=self.job.guidance if guidance is None else guidance,
            further_loras=named(further) if further else None,
            step=0,
            **rest,
        )
        if source is not None:
            return self._with_source(order, source, size)
        if self.job.has_pairs:
            raise UserError(f"This run learned from pairs. {Remedy.GIVE_SOURCE}")
        return order

    def _with_source(self, order: SampleOrder, source: Picture, size: Any) -> SampleOrder:
        """The result has the source's shape, unless `size` gives both sides."""
        picture, sides, remark = read_source(source), (order.width, order.height), ""
        if size and len(_listed(size)) == 2:
            fitted = buckets.crop(picture.image, sides)
        else:
            sides = result_size(picture.size, order.width, self.size_multiple, None if size else self.job.degrade)
            fitted = picture.image.resize(sides, Image.Resampling.LANCZOS)
            remark = "" if size else size_remark(picture.size, sides, self.job.degrade)
        guidance = order.source_guidance or self.job.source_guidance
        own = {"width": sides[0], "height": sides[1], "source": fitted, "source_guidance": guidance, "remark": remark}
        return SampleOrder.checked(**dict(order) | own)

    def sample(
        self, order: SampleOrder, weights: Path | None, further: Stack, listener: events.Listener, **place: Any
    ) -> list[str]:
        """`weights` is None for the base model. `place` has the rest of `Sample`'s fields."""
        paths: list[str] = []
        if order.remark:
            listener(events.Notice(order.remark))
        if self.job.training_method.has_frozen_base:
            for side in (order.width, order.height):
                require_side(side, self.base, "size")
            if order.negative_prompt and not self.base.takes_negative_prompt:
                raise UserError("This model's guidance is distilled, so it takes no negative prompt. Leave it out.")

        def collect(event: events.Event) -> None:
            paths.extend(event.paths if isinstance(event, events.Sampled) else [])
            listener(event)

        self.draw(functools.partial(Sample, order=order, **place), [order], weights, collect, further)
        return paths

    def draw(
        self,
        request: Drawing,
        orders: list[SampleOrder],
        weights: Path | None,
        listener: events.Listener,
        further: Stack = (),
    ) -> None:
        """Send a request that draws pictures, and again with a leaner setup if memory runs out."""
        first = orders[0]
        side, loras = max(first.width, first.height), further
        job = self.job.replace(resolution=side)
        if weights and not job.training_method.has_frozen_base:
            job = job.replace(model=weights, vae=None)  # the export holds it
            base = fetch(describe(job), job)
        else:
            base, loras = self.base, ((weights, first.strength), *further) if weights else further
        base = _for_source(base, first)
        opened = open_stack(loras, base)
        base = replace(base, adapters=shapes_of(opened))
        prompts = [text for order in orders for text in (order.prompt, order.negative_prompt)]
        for line in [*(note for lora, _ in opened for note in lora.notes), *prompt_warnings(prompts, base, job)]:
            listener(events.Notice(line))
        machine = local.this_machine(job, base, self.failed_modes)
        local.require_gpu(job, base, machine)

        def attempt(machine: Hardware, **leaner: Any) -> None:
            plan = local.make_plan(job, base, machine, listener) if local.needs_plan(job, base, machine) else None
            setup = plan.setup if plan else starting_setup(job, base, machine)
            spare = machine.ram_gib - (plan.ram_gib if plan else 0) - _RAM_TO_SPARE_GIB
            setup = replace(setup, text_ram_gib=max(0, spare), **leaner)
            try:
                warm_worker.run(request(setup, job, base, loras), listener)
            except Fp16OverflowError as error:
                mode, remedy = after_overflow(setup)
                listener(events.Recovered(f"{error}, so {remedy}."))
                self.failed_modes.add(mode)
                attempt(replace(machine, broken=machine.broken | {mode}), **leaner)

        try:
            attempt(machine)
        except OutOfMemoryError:
            listener(events.Recovered("Memory ran out while sampling; going on one picture at a time, in tiles."))
            try:
                attempt(
                    replace(machine, broken=machine.broken | self.failed_modes),
                    sample_batch=1,
                    decode_tile=max(32, side // 32 * 8),
                )
            except OutOfMemoryError as error:
                raise OutOfMemoryError(_too_large(job, side), error.details) from None

    def duration(self, pictures: int) -> str:
        """Roughly how long drawing takes on this machine, in words."""
        machine = local.this_machine(self.job, self.base, self.failed_modes)
        if not local.needs_plan(self.job, self.base, machine):
            return "a moment"
        plan = local.make_plan(self.job.replace(resolution=self.resolution), self.base, machine, lambda event: None)
        return f"roughly {max(1, round(pictures * plan.estimate.picture_seconds(plan.setup, machine) / 60))} min"


def _for_source(base: Base, order: SampleOrder) -> Base:
    if order.source and not (base.reads_source or base.has_source_channels or base.spec.source_as == "tokens"):
        raise UserError("This model did not learn from pairs, so it takes no source. Leave source out.")
    if base.has_source_channels and not order.source:
        raise UserError(f"This model edits pictures. {Remedy.GIVE_SOURCE}")
    return replace(base, reads_source=bool(order.source))


def _too_large(job: Job, side: int) -> str:
    start = f"Memory ran out while sampling at {side} px. Choose a smaller size, or"
    if job.memory_limit == "auto":
        return f"{start} close other programs that use the GPU."
    return f"{start} lift the run's memory_limit of {job.memory_limit:g} GiB. {Remedy.LIFT_MEMORY_LIMIT}"


def _listed(size: Any) -> Sequence[Any]:
    return re.split(r"[xX×*,]", size) if isinstance(size, str) else size if isinstance(size, Sequence) else [size]


def _sides(size: Any) -> tuple[int, int]:
    sides = _listed(size)
    if len(sides) not in (1, 2):
        raise UserError("size is one side, or a width and a height: size=512, or size=(512, 768).")
    try:
        return _SIDE.validate_python(sides[0]), _SIDE.validate_python(sides[-1])
    except ValidationError as error:
        raise UserError(f"size: {error.errors()[0]['msg'].removeprefix('Input ')}, not {size!r}.") from None
