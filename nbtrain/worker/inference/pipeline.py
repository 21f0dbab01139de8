"""`SamplingPipeline`: the model that the warm worker keeps loaded between requests."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nbtrain import events
from nbtrain.core.files import GIB, digest
from nbtrain.events import Stage
from nbtrain.loras.matrices import added_up
from nbtrain.loras.shapes import part_of
from nbtrain.loras.stacks import Stack, open_stack
from nbtrain.planning.search import CUDA_CONTEXT_GIB
from nbtrain.settings.job import POLICIES, Job
from nbtrain.tasks import Channel, Embed, Sample, SampleOrder
from nbtrain.worker import meter, startup_check
from nbtrain.worker.adapters import lora
from nbtrain.worker.adapters.weights import fill
from nbtrain.worker.cache import TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.devices import DTYPES, HOST, visiting
from nbtrain.worker.families.storage import keep_in_ram
from nbtrain.worker.families.values import Sampler, Tensors
from nbtrain.worker.inference.generator import Generated, ImageGenerator
from nbtrain.worker.torch_build import require_usable_card

_loaded: dict[str, SamplingPipeline] = {}


class SamplingPipeline:
    """The denoiser stays on the device, and the text encoders wait on the host."""

    def __init__(self, context: Context) -> None:
        context.emit(events.Progress(Stage.LOADING))
        self.generator = ImageGenerator(context, 0)
        self.denoiser = context.load(context.family.base.spec.denoiser)
        context.apply_patches(self.denoiser)
        self.adapted = nn.ModuleDict()
        """The parts that have adapters now."""

    @property
    def context(self) -> Context:
        return self.generator.context

    @functools.cached_property
    def encoders(self) -> nn.ModuleDict:
        """Of a large one, the layers that host RAM has no room for stay on disk."""
        context, family = self.context, self.context.family
        parts, dtype = family.base.spec.text_encoders, DTYPES[context.setup.text_precision]
        with meter.uncounted():
            encoders = nn.ModuleDict({part: family.load(part, dtype, HOST, "disk") for part in parts})
        keep_in_ram(encoders, context.setup.text_ram_gib * GIB)
        return encoders

    @torch.no_grad()
    def use(self, loras: Stack) -> None:
        """These, in place of any before."""
        context, denoiser = self.context, self.context.family.base.spec.denoiser
        lora.detach(self.adapted)
        opened = open_stack(loras, context.family.base)
        adapters = added_up((fitted.adapters(), strength) for fitted, strength in opened)
        parts = sorted({part_of(name) for name in adapters})
        self.adapted = nn.ModuleDict(
            {part: self.denoiser if part == denoiser else self.encoders[part] for part in parts}
        )
        for part in parts:
            with nullcontext() if part == denoiser else meter.uncounted():
                lora.attach(self.adapted, {name: one.shape for name, one in adapters.items() if part_of(name) == part})
        fill(self.adapted, adapters.get)
        lora.Lora(self.denoiser, context.dtype).switch_on()

    def generate(self, order: SampleOrder) -> list[Generated]:
        context, text = self.context, self._text(order.prompt)
        negative = self.generator.negative(self._text, order.negative_prompt)
        source = self.generator.encode(order.source) if order.source else None
        sampler = sampler_of(order, context.job)
        seeds, size = range(order.seed, order.seed + order.count), context.setup.sample_batch
        groups = [seeds[start : start + size] for start in range(0, order.count, size)]
        return [
            result
            for group in context.work_through(Stage.SAMPLING, groups, units=order.count)
            for result in self.generator.generate(self.denoiser, text, negative, group, sampler, source)
        ]

    def held_gib(self) -> float:
        self.context.release_memory()
        return torch.cuda.memory_reserved() / GIB + CUDA_CONTEXT_GIB if self.context.device.type == "cuda" else 0.0

    @torch.no_grad()
    def _text(self, prompt: str) -> Tensors:
        context = self.context
        is_adapted = any(part in self.adapted for part in context.family.base.spec.text_encoders)
        if context.family.base.spec.has_large_text_encoder and not is_adapted:
            texts = TextCache(context)
            texts.fill([prompt], self._encoders_on_device)
            context.release_memory()
            return texts.read(prompt)
        with self._encoders_on_device() as encoders:
            return context.family.encode_text(encoders, context.tokens(prompt))

    @contextmanager
    def _encoders_on_device(self) -> Iterator[dict[str, Any]]:
        adapters = lora.Lora(self.encoders, DTYPES[self.context.setup.text_precision])
        with visiting(self.encoders, self.context.device):
            try:
                adapters.switch_on()
                yield dict(self.encoders.items())
            finally:
                adapters.switch_off()


@contextmanager
def opened(request: Sample | Embed, channel: Channel) -> Iterator[SamplingPipeline]:
    """The loaded pipeline if it suits the request, and else a new one in its place."""
    job, base, setup = request.job, request.base, request.setup
    reading = job.model_dump(include=set(POLICIES.where(lambda policy: policy.text)))
    key = digest(
        base.identity, base.configs["scheduler"], setup.device, setup.mode, setup.quantize, reading, base.is_widened
    )
    if key in _loaded:
        context = replace(_loaded[key].context, job=job, setup=setup, channel=channel)
    else:
        _loaded.clear()
        context = Context.of(request, channel)
        require_usable_card(context.device)
        context.release_memory()
        context = startup_check.with_sound_patches(context)
    with context.within_limits():
        pipeline = _loaded[key] = _loaded.get(key) or SamplingPipeline(context)
        meter.counted(pipeline.denoiser)
        pipeline.generator.context, pipeline.generator.tile = context, setup.decode_tile
        yield pipeline


def sampler_of(order: SampleOrder, job: Job) -> Sampler:
    return Sampler(
        order.width,
        order.height,
        order.steps,
        order.guidance,
        source_guidance=order.source_guidance,
        sampler=job.sampler,
    )
