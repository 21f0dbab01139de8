"""Sampling from an exported file, in the standby worker, which keeps the model loaded between calls."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from nbtrain import events
from nbtrain.core.files import GIB, digest
from nbtrain.core.pictures import save_new
from nbtrain.planning.search import CUDA_CONTEXT_GIB
from nbtrain.tasks import Channel, Errand, SampleOrder
from nbtrain.worker import startup_check
from nbtrain.worker.adapters import weights as adapters
from nbtrain.worker.adapters.lora import Lora
from nbtrain.worker.cache import TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.families import open_family
from nbtrain.worker.families.family import Sampler, Tensors
from nbtrain.worker.families.loading import HOST
from nbtrain.worker.inference.generator import Generated, ImageGenerator, visiting
from nbtrain.worker.processes import Processes

_pipelines: dict[str, SamplingPipeline] = {}


class SamplingPipeline:
    """The denoiser stays on the device. The text encoders wait in host RAM, or on disk if they are large."""

    def __init__(self, context: Context) -> None:
        job, family, spec = context.job, context.family, context.family.base.spec
        context.emit(events.Progress("loading the model"))
        self.context, self.generator = context, ImageGenerator(context, 0)
        waiting = [] if spec.large_parts else spec.text_encoders
        self.encoders = nn.ModuleDict({part: family.load(part, context.dtype, HOST) for part in waiting})
        self.denoiser = context.load(spec.denoiser)
        self.adapted = nn.ModuleDict(
            {spec.denoiser: self.denoiser, **(self.encoders if job.train_text_encoder else {})}
        )
        for part, module in self.adapted.items() if job.method == "lora" else []:
            adapters.attach(module, family.adapter_targets(part, module, job.targets), job)
        family.streamline(self.denoiser)
        self.weights = adapters.trainable(self.adapted)
        self.lora, self.text_lora = Lora(self.denoiser, context.dtype), Lora(self.encoders, context.dtype)
        self.strength: float | None = None

    @torch.no_grad()
    def use(self, lora: Path | None, strength: float) -> None:
        self.lora.switch_off()
        self.strength = strength if lora else None
        if lora:
            adapters.load_file(lora, self.weights, self.context.family, self.context.job)
            self.lora.switch_on(strength)

    @torch.no_grad()
    def text(self, prompt: str) -> Tensors:
        context = self.context
        if not self.encoders:
            texts = TextCache(replace(context, setup=replace(context.setup, text_from_disk=True)))
            texts.fill([prompt])
            context.release_memory()
            return texts[prompt]
        tokens = {part: ids.to(context.device) for part, ids in context.family.tokenize([prompt]).items()}
        with visiting(self.encoders, context.device):
            if self.strength is not None:
                self.text_lora.switch_on(self.strength)
            try:
                return context.family.encode_text(dict(self.encoders.items()), tokens)
            finally:
                self.text_lora.switch_off()

    def generate(self, order: SampleOrder) -> list[Generated]:
        context, text = self.context, self.text(order.prompt)
        negative = (
            self.text(order.negative_prompt) if order.negative_prompt else context.family.unconditional(self.text(""))
        )
        seeds, size = range(order.seed, order.seed + order.count), context.setup.sample_batch
        groups = [seeds[start : start + size] for start in range(0, order.count, size)]
        return [
            result
            for group in context.work_through("sampling", groups, units=order.count)
            for result in self.generator.generate(self.denoiser, text, negative, group, _sampler(order))
        ]


def open_pipeline(channel: Channel, errand: Errand) -> SamplingPipeline:
    job, base, setup = errand.job, errand.base, errand.setup
    shape = job.model_dump(include={"method", "rank", "alpha", "targets", "dora", "train_text_encoder"})
    key = digest(base.identity, base.configs["scheduler"], setup.device, setup.precision, setup.quantize, shape)
    if key not in _pipelines:
        _pipelines.clear()
        context = Context(job, setup, open_family(base), Processes(setup), channel)
        startup_check.require_usable_card(context.device)
        context.release_memory()
        _pipelines[key] = SamplingPipeline(context)
    pipeline = _pipelines[key]
    pipeline.context = pipeline.generator.context = replace(pipeline.context, job=job, setup=setup, channel=channel)
    pipeline.generator.tile = setup.decode_tile
    return pipeline


def sample(channel: Channel, errand: Errand, lora: Path | None, order: SampleOrder) -> None:
    pipeline = open_pipeline(channel, errand)
    pipeline.use(lora, order.strength)
    paths, name = [], f"step-{order.step}" if order.step else "base"
    settings = order.model_dump(exclude={"count", "seed"}, exclude_none=True)
    for seed, result in enumerate(pipeline.generate(order), order.seed):
        file = errand.run / "samples" / f"{name}-{digest(settings)[:6]}-seed-{seed}.png"
        paths.append(str(save_new(result.image, file, result.notes(order.prompt, seed, _sampler(order)) | settings)))
        if result.fault:
            channel.emit(events.Notice(f"The picture with seed {seed} is {result.fault}."))
    channel.emit(events.Sampled(paths, held_gib(pipeline.context)))


def held_gib(context: Context) -> float:
    context.release_memory()
    return torch.cuda.memory_reserved() / GIB + CUDA_CONTEXT_GIB if context.device.type == "cuda" else 0.0


def _sampler(order: SampleOrder) -> Sampler:
    return Sampler(order.width, order.height, order.steps, order.guidance)
