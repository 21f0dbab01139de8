"""Sampling from an exported file, in the standby worker, which keeps the model loaded between calls."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from nbtrain.families import open_family
from nbtrain.families.loading import HOST
from nbtrain.families.protocol import Sampler, Tensors
from nbtrain.files import GIB, digest
from nbtrain.launch import events, trial
from nbtrain.launch.tasks import Line
from nbtrain.memory.planner import CUDA_CONTEXT_GIB
from nbtrain.pictures import save_new
from nbtrain.results.errands import Errand, SampleOrder
from nbtrain.results.painter import Painter, Painting, visiting
from nbtrain.training import adapters
from nbtrain.training.cache import TextCache
from nbtrain.training.context import Context
from nbtrain.training.lora import Lora
from nbtrain.training.team import Team

_studios: dict[str, Studio] = {}


class Studio:
    """The denoiser stays on the device. The text encoders wait in host RAM, or on disk if they are large."""

    def __init__(self, context: Context) -> None:
        job, family, spec = context.job, context.family, context.family.base.spec
        context.emit(events.Progress("loading the model"))
        self.context, self.painter = context, Painter(context, 0)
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

    def paint(self, order: SampleOrder) -> list[Painting]:
        context, text = self.context, self.text(order.prompt)
        negative = (
            self.text(order.negative_prompt) if order.negative_prompt else context.family.unconditional(self.text(""))
        )
        seeds, size = range(order.seed, order.seed + order.count), context.setup.sample_batch
        groups = [seeds[start : start + size] for start in range(0, order.count, size)]
        return [
            painting
            for group in context.work_through("sampling", groups, units=order.count)
            for painting in self.painter.paint(self.denoiser, text, negative, group, _sampler(order))
        ]


def open_studio(line: Line, errand: Errand) -> Studio:
    job, base, setup = errand.job, errand.base, errand.setup
    shape = job.model_dump(include={"method", "rank", "alpha", "targets", "dora", "train_text_encoder"})
    key = digest(base.identity, base.configs["scheduler"], setup.device, setup.precision, setup.quantize, shape)
    if key not in _studios:
        _studios.clear()
        context = Context(job, setup, open_family(base), Team(setup), line)
        trial.require_usable_card(context.device)
        context.release_memory()
        _studios[key] = Studio(context)
    studio = _studios[key]
    studio.context = studio.painter.context = replace(studio.context, job=job, setup=setup, line=line)
    studio.painter.tile = setup.decode_tile
    return studio


def sample(line: Line, errand: Errand, lora: Path | None, order: SampleOrder) -> None:
    studio = open_studio(line, errand)
    studio.use(lora, order.strength)
    paths, name = [], f"step-{order.step}" if order.step else "base"
    settings = order.model_dump(exclude={"count", "seed"}, exclude_none=True)
    for seed, painting in enumerate(studio.paint(order), order.seed):
        file = errand.run / "samples" / f"{name}-{digest(settings)[:6]}-seed-{seed}.png"
        paths.append(
            str(save_new(painting.image, file, painting.notes(order.prompt, seed, _sampler(order)) | settings))
        )
        if painting.fault:
            line.emit(events.Notice(f"The picture with seed {seed} is {painting.fault}."))
    line.emit(events.Sampled(paths, held_gib(studio.context)))


def held_gib(context: Context) -> float:
    context.release_memory()
    return torch.cuda.memory_reserved() / GIB + CUDA_CONTEXT_GIB if context.device.type == "cuda" else 0.0


def _sampler(order: SampleOrder) -> Sampler:
    return Sampler(order.width, order.height, order.steps, order.guidance)
