"""Define `SamplingPipeline`, the model that a warm worker keeps loaded between requests."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import nn

from nbtrain import events
from nbtrain.core.files import GIB, digest
from nbtrain.core.prompt_weights import Text
from nbtrain.data.sources import content_digest
from nbtrain.events import Stage
from nbtrain.loras.shapes import part_of
from nbtrain.loras.stacks import Stack
from nbtrain.planning.search import CUDA_CONTEXT_GIB
from nbtrain.settings.job import POLICIES
from nbtrain.tasks import Channel, Embed, Sample, SampleOrder
from nbtrain.worker import meter, startup_check
from nbtrain.worker.adapters.adapter import Adapter
from nbtrain.worker.adapters.catalog import ADAPTERS
from nbtrain.worker.adapters.embedding import words_in
from nbtrain.worker.cache import TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.devices import DTYPES, HOST, moved_to
from nbtrain.worker.families.storage import keep_in_ram
from nbtrain.worker.families.values import SamplingSettings, Tensors
from nbtrain.worker.inference.generator import Generated, ImageGenerator
from nbtrain.worker.sourced_text import EncoderInput, SourcedText
from nbtrain.worker.torch_build import require_usable_card

_loaded: dict[str, SamplingPipeline] = {}


class SamplingPipeline:
    """A base model with any LoRAs. The denoiser stays on the device, and the text encoders in host RAM."""

    def __init__(self, context: Context) -> None:
        context.emit(events.Progress(Stage.LOADING))
        self.generator = ImageGenerator(context, 0)
        self.denoiser = context.load(context.family.base.spec.denoiser)
        context.apply_patches(self.denoiser)
        self.adapted = nn.ModuleDict()
        """The parts that have adapter layers."""
        self.adapters = [kind(context.job, context.family.base) for kind in ADAPTERS.values()]
        """One of each kind, since a stack can mix them."""

    @property
    def context(self) -> Context:
        """Return the context of the current request."""
        return self.generator.context

    @functools.cached_property
    def encoders(self) -> nn.ModuleDict:
        """Return the text encoders, loaded on first use. Layers that do not fit in host RAM stay on disk."""
        context = self.context
        family = context.family
        parts = family.base.spec.text_encoders
        dtype = DTYPES[context.setup.text_precision]
        with meter.uncounted():
            encoders = nn.ModuleDict({part: family.load(part, dtype, HOST, "disk") for part in parts})
        keep_in_ram(encoders, context.setup.text_ram_gib * GIB)
        return encoders

    @torch.no_grad()
    def use(self, loras: Stack) -> None:
        """Apply these files in place of any earlier ones."""
        context = self.context
        for adapter in reversed(self.adapters):
            adapter.detach(self.adapted)
        self.adapted = nn.ModuleDict()
        for adapter in self.adapters:
            self._attach(adapter, adapter.read_files(loras))
            adapter.switch(self.denoiser, context.dtype).switch_on()
        context.family.words = words_in(self.adapted)

    def _attach(self, adapter: Adapter[Any], stored: Mapping[str, Any]) -> None:
        for part in sorted({part_of(name) for name in stored}):
            of_part = {name: weights for name, weights in stored.items() if part_of(name) == part}
            if part == self.context.family.base.spec.denoiser:
                self.adapted[part] = self.denoiser
                adapter.attach_stored(self.adapted, of_part)
            else:
                self.adapted[part] = self.encoders[part]
                with meter.uncounted():  # the text encoders are on the host
                    adapter.attach_stored(self.adapted, of_part)

    def generate(self, order: SampleOrder) -> list[Generated]:
        """Generate the order's images, with consecutive seeds."""
        context = self.context
        generator = self.generator
        prompts: list[Text] = [order.prompt, order.negative_prompt or ""]
        if order.is_typed:
            prompts = [context.read_prompt(order.prompt), context.read_prompt(order.negative_prompt or "")]
        text_of = functools.partial(self._text, order.sources)
        text = text_of(prompts[0])
        negative = generator.negative(text_of, prompts[1])
        generate = functools.partial(generator.generate, self.denoiser, text, negative)
        sampler = sampler_of(order)
        sources = [generator.encode(source)["mean"] for source in order.sources]
        picture = None
        if order.image:
            picture = generator.encode(order.image)

        def second_pass(first: Generated, seed: int) -> Generated:
            if first.fault or not order.hires:
                return first
            width, height = order.final_size
            enlarged = generator.encode(first.image.resize((width, height), Image.Resampling.LANCZOS))
            larger = replace(sampler, width=width, height=height, denoise=order.denoise)
            return generate([seed], larger, picture=enlarged)[0]

        seeds = range(order.seed, order.seed + order.count)
        size = context.setup.sample_batch
        groups = [seeds[start : start + size] for start in range(0, order.count, size)]
        results: list[Generated] = []
        for group in context.share_with_progress(Stage.SAMPLING, groups, units=order.count):
            results += map(second_pass, generate(group, sampler, sources, picture), group)
        return results

    def held_gib(self) -> float:
        """Return the GPU memory that this worker holds while it is idle."""
        self.context.release_memory()
        if self.context.device.type != "cuda":
            return 0.0
        return torch.cuda.memory_reserved() / GIB + CUDA_CONTEXT_GIB

    @torch.no_grad()
    def _text(self, sources: list[Image.Image], typed: Text) -> Tensors:
        context = self.context
        prompt: EncoderInput = typed
        if context.family.base.encoder_sees_sources:
            key = digest([(source.size, content_digest(source.tobytes())) for source in sources])
            prompt = SourcedText(str(typed), key, lambda: sources)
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
        dtype = DTYPES[self.context.setup.text_precision]
        with moved_to(self.encoders, self.context.device), ExitStack() as undo:
            for adapter in self.adapters:
                switch = adapter.switch(self.encoders, dtype)
                undo.callback(switch.switch_off)
                switch.switch_on()
            yield dict(self.encoders.items())


@contextmanager
def opened(request: Sample | Embed, channel: Channel) -> Iterator[SamplingPipeline]:
    """Yield a pipeline for the request. The loaded one is reused if it suits, and replaced otherwise."""
    job = request.job
    base = request.base
    setup = request.setup
    text_settings = job.model_dump(include=set(POLICIES.where(lambda policy: policy.text)))
    key = digest(
        base.identity,
        base.configs["scheduler"],
        setup.device,
        setup.mode,
        setup.quantize,
        text_settings,
        base.is_widened,
        base.encoder_sees_sources,
    )
    if key in _loaded:
        context = replace(_loaded[key].context, job=job, setup=setup, channel=channel)
    else:
        _loaded.clear()
        context = Context.of(request, channel)
        require_usable_card(context.device)
        context.release_memory()
        context = startup_check.with_working_patches(context)
    with context.within_limits():
        if key not in _loaded:
            _loaded[key] = SamplingPipeline(context)
        pipeline = _loaded[key]
        meter.counted(pipeline.denoiser)
        pipeline.generator.context = context
        pipeline.generator.tile = setup.decode_tile
        yield pipeline


def sampler_of(order: SampleOrder) -> SamplingSettings:
    """Return the sampling settings of an order's first pass."""
    return SamplingSettings(
        order.width,
        order.height,
        order.steps,
        order.guidance,
        source_guidance=order.source_guidance,
        sampler=order.sampler,
        denoise=order.denoise if order.image else None,
    )
