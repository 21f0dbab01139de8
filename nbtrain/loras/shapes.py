"""Which layers a job adapts, and at what rank. A layer's name is its part and its path: `unet.conv_in`."""

from __future__ import annotations

import re

from nbtrain.core.families.spec import Layers
from nbtrain.models.base import Base, LoraShape
from nbtrain.settings.job import Job


def shapes_for(job: Job, base: Base, layers: Layers | None = None) -> dict[str, LoraShape]:
    """The adapter of each layer that has one. `layers` are all of the model's, unless they are given."""
    layers = base.layers if layers is None else layers
    spec, started = base.spec, {part_of(name) for name in base.adapters}
    parts = set() if started else {spec.denoiser}
    if job.train_text_encoder and started.isdisjoint(spec.text_encoders):
        parts |= set(spec.text_encoders)
    chosen = targeted(base, layers, job.targets, bool(job.conv_rank))
    fresh = {name: _usual(job, layers[name]) for name in chosen if part_of(name) in parts}
    return {name: shape for name, shape in base.adapters.items() if name in layers} | fresh


def targeted(base: Base, layers: Layers, targets: str, with_convolutions: bool) -> list[str]:
    ends = [base.spec.targets[targets], *([base.spec.convolution_targets[targets]] if with_convolutions else [])]
    pattern = re.compile(rf"\.({'|'.join(ends)})$")
    return list(filter(pattern.search, layers))


def part_of(name: str) -> str:
    return name.partition(".")[0]


def is_spatial(weight: tuple[int, ...]) -> bool:
    """A convolution that is wider than one pixel."""
    return len(weight) == 4 and weight[2:] != (1, 1)


def _usual(job: Job, weight: tuple[int, ...]) -> LoraShape:
    if not is_spatial(weight):
        return LoraShape(job.rank, job.alpha, job.dora)
    alpha = job.alpha * job.conv_rank / job.rank if job.conv_rank else job.alpha
    return LoraShape(job.conv_rank or job.rank, job.conv_alpha or alpha, job.dora)
