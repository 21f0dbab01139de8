"""Decide which layers a job adapts, and at what rank.

A layer's name is its part and its path within the part, as in `unet.conv_in`.
"""

from __future__ import annotations

import re

from nbtrain.core.families.spec import Layers
from nbtrain.models.base import Base, LoraShape
from nbtrain.settings.job import Job


def shapes_for(job: Job, base: Base, layers: Layers | None = None) -> dict[str, LoraShape]:
    """Return the rank and alpha of each layer that gets an adapter, among `layers` or else all of the model's.

    The adapters of an existing LoRA, in `base.adapters`, are kept. The job then adds only text encoders that it lacks.
    """
    if layers is None:
        layers = base.layers
    spec = base.spec
    adapted_parts = {part_of(name) for name in base.adapters}
    new_parts = set()
    if not adapted_parts:
        new_parts.add(spec.denoiser)
    if job.train_text_encoder and adapted_parts.isdisjoint(spec.text_encoders):
        new_parts.update(spec.text_encoders)

    shapes = {name: shape for name, shape in base.adapters.items() if name in layers}
    for name in targeted(base, layers, job.targets, with_convolutions=bool(job.conv_rank)):
        is_idle = spec.source_layers and spec.source_layers in name and not base.reads_source
        if part_of(name) in new_parts and not is_idle:
            shapes[name] = _shape_from_settings(job, layers[name])
    return shapes


def targeted(base: Base, layers: Layers, targets: str, with_convolutions: bool) -> list[str]:
    """Return the names of the layers that a value of the `targets` setting selects."""
    # The family's spec gives regular expressions for the ends of the names, such as "to_q|to_k".
    endings = base.spec.targets[targets]
    if with_convolutions:
        endings += "|" + base.spec.convolution_targets[targets]
    pattern = re.compile(rf"\.({endings})$")
    return [name for name in layers if pattern.search(name)]


def part_of(name: str) -> str:
    """Return the part that a layer belongs to, such as "unet" for "unet.conv_in"."""
    return name.partition(".")[0]


def is_spatial(weight: tuple[int, ...]) -> bool:
    """Return whether a weight of this shape is that of a convolution larger than 1x1."""
    return len(weight) == 4 and weight[2:] != (1, 1)


def _shape_from_settings(job: Job, weight: tuple[int, ...]) -> LoraShape:
    if not is_spatial(weight):
        return LoraShape(job.rank, job.alpha, job.dora)
    rank = job.rank
    alpha = job.alpha
    if job.conv_rank:
        rank = job.conv_rank
        alpha = job.alpha * job.conv_rank / job.rank  # the same scale as in the other layers
    return LoraShape(rank, job.conv_alpha or alpha, job.dora)
