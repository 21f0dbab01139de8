"""Decide which layers a job adapts, and at what rank.

A layer's name is its part and its path within the part, as in `unet.conv_in`.
"""

from __future__ import annotations

import math
import re

from nbtrain.core.families.spec import Layers
from nbtrain.models.base import Base, LoraShape
from nbtrain.settings.defaults import FULL_MATRIX
from nbtrain.settings.job import Job


def shapes_for(job: Job, base: Base, layers: Layers | None = None) -> dict[str, LoraShape]:
    """Return the rank and alpha of each layer that gets an adapter, among `layers` or else all of the model's.

    The adapters of an existing LoRA, in `base.adapters`, are kept. The job then adds only text encoders that it lacks.
    """
    if layers is None:
        layers = base.layers
    spec = base.spec
    if not job.training_method.adapts_layers:
        return {}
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


def weight_count(shape: LoraShape, weight: tuple[int, ...]) -> int:
    """Return the number of trained weights in the adapter of a layer whose weight has this shape."""
    rows = weight[0]
    inputs = math.prod(weight[1:])
    if shape.small:
        return math.prod(shape.small) + _large_count(shape, rows // shape.small[0], inputs // shape.small[1])
    count = shape.rank * (rows + inputs)
    if shape.kind == "loha":
        return 2 * count
    if shape.dora:
        return count + rows
    return count


def product_count(shape: LoraShape, weight: tuple[int, ...]) -> int:
    """Return the multiplications that a LoKr or a LoHa adds to a layer, for each token."""
    if not shape.small:
        return math.prod(weight)
    rows, columns = shape.small
    return columns * (weight[0] + _large_count(shape, weight[0] // rows, math.prod(weight[1:]) // columns))


def split(side: int, factor: int) -> int:
    """Return the smaller of the two numbers into which a LoKr splits a side, as LyCORIS does."""
    if factor > 0 and side % factor == 0:
        return min(factor, side // factor)
    most = math.isqrt(side)
    if factor > 0:
        most = min(most, factor)
    return max(divisor for divisor in range(1, most + 1) if side % divisor == 0)


def _large_count(shape: LoraShape, rows: int, inputs: int) -> int:
    if shape.rank >= FULL_MATRIX:
        return rows * inputs
    return shape.rank * (rows + inputs)


def _shape_from_settings(job: Job, weight: tuple[int, ...]) -> LoraShape:
    rank = job.rank
    alpha = job.alpha
    if is_spatial(weight):
        if job.conv_rank:
            rank = job.conv_rank
            alpha = job.alpha * job.conv_rank / job.rank  # the same scale as in the other layers
        alpha = job.conv_alpha or alpha
    if job.adapter != "lokr":
        return LoraShape(rank, alpha, job.dora, job.adapter)

    small = (split(weight[0], job.lokr_factor), split(weight[1], job.lokr_factor))
    # Two matrices of that rank would be no smaller than one full one, which LyCORIS never scales.
    if rank >= min(FULL_MATRIX, max(weight[0] // small[0], weight[1] // small[1]) / 2):
        rank = FULL_MATRIX
        alpha = FULL_MATRIX
    return LoraShape(rank, alpha, kind="lokr", small=small)
