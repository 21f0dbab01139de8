"""`Sampler`: have the warm worker generate pictures, for a run or for a LoRA file."""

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
from nbtrain.core.bars import say
from nbtrain.core.errors import Fp16OverflowError, OutOfMemoryError, UserError
from nbtrain.core.remedies import Remedy
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import counted
from nbtrain.data.images import buckets
from nbtrain.data.images.decode import Decoded
from nbtrain.data.images.source_picture import Picture, Sources, read_source, result_size, size_remark
from nbtrain.data.tokens import prompt_warnings
from nbtrain.kernel import local, warm_worker
from nbtrain.loras.stacks import Stack, named, open_stack, shapes_of
from nbtrain.models.base import Base
from nbtrain.models.describe import describe, require_side, require_source_count
from nbtrain.models.fetch import fetch
from nbtrain.models.other_parts import with_checked_small_files
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.plan import Plan
from nbtrain.planning.search import after_overflow, quantize_choices, starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job
from nbtrain.settings.samplers import FLOW_SAMPLER
from nbtrain.tasks import Embed, Sample, SampleOrder, Side

MakeRequest = Callable[[Setup, Job, Base, Stack], Sample | Embed]
"""Builds a request for the worker, given the model to sample with and its LoRAs."""
USUAL_DENOISE = 0.5
_LONGEST_SIDE = 4096
_RAM_TO_SPARE_GIB = 1.5
_SIDE: TypeAdapter[int] = TypeAdapter(Side)
_BETWEEN_SIDES = re.compile(r"[xX×*,]")  # 512x768


class Sampler:
    """Generates pictures with a job's base model. `failed_modes` are the modes of fp16 that overflowed with it."""

    def __init__(self, job: Job, resolution: int, failed_modes: Iterable[str] = ()) -> None:
        self.job = job
        self.resolution = resolution
        self.failed_modes = set(failed_modes)

    @functools.cached_property
    def base(self) -> Base:
        """The base model, downloaded if needed."""
        return self._fetched(describe(self.job))

    def _fetched(self, base: Base) -> Base:
        """Settle `quantize` if it is `auto`, and return the model with the files that suit it."""
        if self.job.quantize != "none":
            base = with_checked_small_files(base, lambda text, code: say(text))
        if self.job.quantize == "auto":
            self.job = self.job.replace(quantize=self._least_quantised(base))
        return fetch(base, self.job)

    def _least_quantised(self, base: Base) -> str:
        """Return the first choice of `quantize` with which sampling fits."""
        job = self.job.replace(resolution=self.resolution)
        machine = local.this_machine(job, base, self.failed_modes)
        choices = quantize_choices(job, base, machine)
        if len(choices) == 1 or not local.needs_plan(job, base, machine):
            return choices[0]
        for quantize in choices[:-1]:
            plan = local.make_plan(job.replace(quantize=quantize), base, machine, lambda event: None)
            if plan.estimate.sampling(plan.setup) <= plan.planner.budget:
                return quantize
        return choices[-1]

    @property
    def base_identity(self) -> str:
        """The hash by which the base model is known."""
        return self.base.identity

    @property
    def size_multiple(self) -> int:
        """The number that the sides of a picture must be a multiple of."""
        return self.base.size_multiple

    def order(
        self,
        prompt: str | None,
        count: int,
        seed: int,
        *,
        strength: float = 1,
        negative_prompt: str | None = None,
        size: Any = None,
        steps: int | None = None,
        guidance: float | None = None,
        further: Stack = (),
        source: Sources | None = None,
        source_guidance: float | None = None,
        sampler: str | None = None,
        image: Picture | None = None,
        hires: float | None = None,
        denoise: float | None = None,
    ) -> SampleOrder:
        """Validate the arguments of `Run.sample`, and return them with the job's values for those that are None."""
        refuse_tokens({"size": size})
        width, height = _parse_size(size or self.resolution)
        if steps is None:
            steps = self.job.sample_steps
        if guidance is None:
            guidance = self.job.guidance
        starts_from_a_picture = image is not None or hires is not None
        if denoise is None and starts_from_a_picture:
            denoise = USUAL_DENOISE
        order = SampleOrder.checked(
            prompt=prompt,
            count=count,
            seed=seed,
            strength=strength,
            negative_prompt=negative_prompt,
            width=width,
            height=height,
            steps=steps,
            guidance=guidance,
            further_loras=named(further) if further else None,
            source_guidance=source_guidance,
            sampler=sampler or self.job.sampler,
            hires=hires,
            denoise=denoise,
            step=0,
        )
        if denoise is not None and not starts_from_a_picture:
            raise UserError("denoise is for image or hires. Give one of them, or leave it out.", code="denoise_alone")
        if source is not None:
            if starts_from_a_picture:
                raise UserError("An edit of a source takes neither image nor hires.", code="source_and_image")
            return self._with_source(order, source, size)
        if self.job.objective.takes_source:
            raise UserError(f"This run learned from pairs. {Remedy.GIVE_SOURCE}")
        if image is not None:
            fitted, _ = self._fitted(order, read_source(image, "image"), size)
            order = SampleOrder.checked(
                **dict(order) | {"width": fitted.width, "height": fitted.height, "image": fitted}
            )
        if starts_from_a_picture:
            order = order.model_copy(update={"size_multiple": self.size_multiple})
            _require_usable_second_pass(order)
        return order

    def sample(
        self,
        order: SampleOrder,
        weights: Path | None,
        further: Stack,
        listener: events.Listener,
        folder: Path,
        name: str,
        segment_id: str = "",
    ) -> list[str]:
        """Generate the order's pictures into `folder`, under names that begin with `name`, and return their paths.

        `weights` is None for the base model. `segment_id` is the segment that trained them, for the pictures' notes.
        """
        if order.remark:
            listener(events.Notice(order.remark))
        if self.job.training_method.has_frozen_base:
            for side in (order.width, order.height):
                require_side(side, self.base, "size")
            if order.negative_prompt and not self.base.takes_negative_prompt:
                raise UserError(
                    "This model's guidance is distilled, so it takes no negative prompt. Leave it out.",
                    code="takes_no_negative_prompt",
                )
            if self.base.prediction_type == "flow" and order.sampler != FLOW_SAMPLER:
                raise UserError(f"{self.base.family} is sampled with Euler only. Leave sampler out.", code="euler_only")
        order = order.model_copy(update={"base_identity": self.base_identity})
        paths: list[str] = []

        def make_request(setup: Setup, job: Job, base: Base, loras: Stack) -> Sample:
            return Sample(setup, job, base, loras, order, folder, name, segment_id)

        def collect(event: events.Event) -> None:
            if isinstance(event, events.Sampled):
                paths.extend(event.paths)
            listener(event)

        self.generate(make_request, [order], weights, collect, further)
        return paths

    def generate(
        self,
        make_request: MakeRequest,
        orders: list[SampleOrder],
        weights: Path | None,
        listener: events.Listener,
        further: Stack = (),
    ) -> None:
        """Send a request that generates pictures. Retry in another precision on overflow, or leaner on low memory."""
        side = max(orders[0].final_size)
        job, base, loras = self._model_for(orders, side, weights, further, listener)
        machine = local.this_machine(job, base, self.failed_modes)
        local.require_gpu(job, base, machine)

        def attempt(machine: Hardware, **leaner: Any) -> None:
            setup = replace(_choose_setup(job, base, machine, listener), **leaner)
            try:
                warm_worker.run(make_request(setup, job, base, loras), listener)
            except Fp16OverflowError as error:
                mode, remedy = after_overflow(setup)
                listener(events.Recovered(f"{error}, so {remedy}.", code=error.code))
                self.failed_modes.add(mode)
                attempt(replace(machine, broken=machine.broken | {mode}), **leaner)

        try:
            attempt(machine)
        except OutOfMemoryError:
            listener(
                events.Recovered(
                    "Memory ran out while sampling; going on one picture at a time, in tiles.", code="memory"
                )
            )
            machine = replace(machine, broken=machine.broken | self.failed_modes)
            try:
                attempt(machine, sample_batch=1, decode_tile=max(32, side // 32 * 8))
            except OutOfMemoryError as error:
                raise OutOfMemoryError(_too_large(job, side), error.details, code=error.code) from None

    def plan(self, **changes: Any) -> Plan | None:
        """Return the job's plan on this machine, with these changes. A small model on a CPU has none."""
        machine = local.this_machine(self.job, self.base, self.failed_modes)
        if not local.needs_plan(self.job, self.base, machine):
            return None
        job = self.job.replace(resolution=self.resolution, **changes)
        return local.make_plan(job, self.base, machine, lambda event: None)

    def _with_source(self, order: SampleOrder, source: Sources, size: Any) -> SampleOrder:
        """Return the order with its source pictures. The first gives the result its shape."""
        pictures: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
        trained_with = 1 + len(self.job.further_sources)
        if not pictures or (trained_with > 1 and len(pictures) != trained_with):
            raise UserError(
                f"This run learned from {counted(trained_with, 'source')} for each picture, and {len(pictures)} are"
                " given. Give a list of that many, in the order of the job's sources.",
                code="other_number_of_sources",
            )
        first, *others = map(read_source, pictures)
        fitted, note = self._fitted(order, first, size)
        references = []
        for other in others:  # at the size at which training saw them
            bucket = buckets.nearest_bucket(other.size, self.resolution, self.size_multiple)
            references.append(buckets.crop(other.image, bucket))
        changes = {
            "width": fitted.width,
            "height": fitted.height,
            "source": fitted,
            "references": references,
            "source_guidance": order.source_guidance or self.job.source_guidance,
            "remark": note,
        }
        return SampleOrder.checked(**dict(order) | changes)

    def _fitted(self, order: SampleOrder, picture: Decoded, size: Any) -> tuple[Image.Image, str]:
        """Return a picture at the size of the result, and any notice. It keeps its shape, unless `size` has one."""
        if size and len(_split_size(size)) == 2:
            return buckets.crop(picture.image, (order.width, order.height)), ""
        if size:
            sides = result_size(picture.size, order.width, self.size_multiple, None)
            note = ""
        else:
            sides = result_size(picture.size, order.width, self.size_multiple, self.job.degrade)
            note = size_remark(picture.size, sides, self.job.degrade)
        return picture.image.resize(sides, Image.Resampling.LANCZOS), note

    def _model_for(
        self, orders: list[SampleOrder], side: int, weights: Path | None, further: Stack, listener: events.Listener
    ) -> tuple[Job, Base, Stack]:
        """Return the job, the model and the LoRAs to sample with, and pass on warnings about them and the prompts."""
        loras = further
        if weights and not self.job.training_method.has_frozen_base:
            job = self.job.replace(resolution=side, model=weights, vae=None)  # the export holds the VAE
            base = fetch(describe(job), job)
        else:
            base = self.base
            job = self.job.replace(resolution=side)
            if weights:
                loras = ((weights, orders[0].strength), *further)
        base = _for_source(base, orders[0])
        opened = open_stack(loras, base)
        base = replace(base, adapters=shapes_of(opened))

        warnings = [note for lora, _ in opened for note in lora.notes]
        prompts = [text for order in orders for text in (order.prompt, order.negative_prompt)]
        warnings += prompt_warnings(prompts, base, job)
        for warning in warnings:
            listener(events.Notice(warning))
        return job, base, loras


def _require_usable_second_pass(order: SampleOrder) -> None:
    """Raise `UserError` unless picture to picture, or a second pass, has a step to take and a size within the limit."""
    assert order.denoise
    if int(order.steps * order.denoise) == 0:
        raise UserError(
            f"A denoise of {order.denoise:g} leaves none of the {order.steps} steps to take. Raise one of them.",
            code="no_steps_left",
        )
    if max(order.final_size) > _LONGEST_SIDE:
        raise UserError(
            f"hires would make a side of {max(order.final_size)} px, and the limit is {_LONGEST_SIDE}. Lower it.",
            code="over_the_limit",
        )


def _choose_setup(job: Job, base: Base, machine: Hardware, listener: events.Listener) -> Setup:
    """Return the setup to sample with. The RAM that it leaves over may hold a text encoder between prompts."""
    free_ram_gib = machine.ram_gib
    if local.needs_plan(job, base, machine):
        plan = local.make_plan(job, base, machine, listener)
        setup = plan.setup
        free_ram_gib -= plan.ram_gib
    else:
        setup = starting_setup(job, base, machine)
    return replace(setup, text_ram_gib=max(0, free_ram_gib - _RAM_TO_SPARE_GIB))


def _for_source(base: Base, order: SampleOrder) -> Base:
    can_take_source = base.reads_source or base.has_source_channels or base.spec.source_as == "tokens"
    if order.source and not can_take_source:
        raise UserError(
            "This model did not learn from pairs, so it takes no source. Leave source out.", code="takes_no_source"
        )
    if base.has_source_channels and not order.source:
        raise UserError(f"This model edits pictures. {Remedy.GIVE_SOURCE}")
    require_source_count(len(order.sources), base)
    return replace(base, reads_source=bool(order.source), references=len(order.references))


def _too_large(job: Job, side: int) -> str:
    start = f"Memory ran out while sampling at {side} px. Choose a smaller size, or"
    if job.memory_limit == "auto":
        return f"{start} close other programs that use the GPU."
    return f"{start} lift the run's memory_limit of {job.memory_limit:g} GiB. {Remedy.LIFT_MEMORY_LIMIT}"


def _split_size(size: Any) -> Sequence[Any]:
    if isinstance(size, str):
        return _BETWEEN_SIDES.split(size)
    if isinstance(size, Sequence):
        return size
    return [size]


def _parse_size(size: Any) -> tuple[int, int]:
    sides = _split_size(size)
    if len(sides) not in (1, 2):
        raise UserError("size is one side, or a width and a height: size=512, or size=(512, 768).")
    try:
        return _SIDE.validate_python(sides[0]), _SIDE.validate_python(sides[-1])
    except ValidationError as error:
        raise UserError(f"size: {error.errors()[0]['msg'].removeprefix('Input ')}, not {size!r}.") from None
