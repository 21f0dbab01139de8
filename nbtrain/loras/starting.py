"""What `init_lora` decides about a job: its layers, their ranks and alphas, and whether text encoders train."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.text import counted
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.shapes import is_spatial, part_of, targeted
from nbtrain.models.base import Base, LoraShape
from nbtrain.settings.job import Job

Shapes = dict[str, LoraShape]
_MOST_RANK = 1024
_WITHOUT_TEXT = "For a copy without that part: nbtrain.Lora(path).convert(text_encoder=False)."


@dataclass(frozen=True)
class Beginning:
    job: Job
    base: Base
    notes: list[str] = field(default_factory=list)


def from_init_lora(job: Job, base: Base, recorded: Shapes | None = None) -> Beginning:
    """A run that is under way has its shapes `recorded`, and needs no file."""
    assert job.init_lora
    file, notes = Path(job.init_lora), []
    if not (shapes := recorded):
        try:
            fitted = open_lora(file, base)
        except UserError as error:
            raise UserError(f"init_lora: {error}") from None
        shapes, notes = _with_given_alphas(job, base, fitted.shapes), fitted.notes
    settings, given = settings_of(shapes, base), job.model_fields_set
    if settings["train_text_encoder"] and not base.spec.trains_text_encoders:
        raise UserError(
            f"init_lora: {file} also adapts the text encoder, which {base.family} cannot train. {_WITHOUT_TEXT}"
        )
    if (highest := max(shape.rank for shape in shapes.values())) > _MOST_RANK:
        raise UserError(f"init_lora: {file} has rank {highest}, over the limit of {_MOST_RANK}. Use Lora.resize on it.")
    if not recorded and job.dora:  # a DoRA's lengths start from those of the adapted layer
        shapes = {name: replace(shape, dora=True) for name, shape in shapes.items()}
    elif settings["dora"] != all(shape.dora for shape in shapes.values()):
        raise UserError(f"init_lora: {file} is a DoRA in some layers only. Set dora = true to make it one in all.")
    settings |= {name: True for name in ("dora", "train_text_encoder") if getattr(job, name)}
    settings |= {name: getattr(job, name) for name in ("alpha", "conv_alpha") if name in given}
    overruled = [
        name
        for name in ("rank", "conv_rank", "targets", "dora", "train_text_encoder")
        if name in given and getattr(job, name) != settings[name]
    ]
    said = f"{file.name} decides the layers and their ranks: {in_words(shapes, base)}."
    if overruled:
        said += f" So the job's {' and '.join(overruled)} {'is' if len(overruled) == 1 else 'are'} not used."
    if "train_text_encoder" in overruled:
        said += f" {_WITHOUT_TEXT}"
    return Beginning(job.replace(**settings), replace(base, adapters=shapes), [said, *notes])


def settings_of(shapes: Shapes, base: Base) -> dict[str, Any]:
    """The job settings that come nearest to these adapters."""
    layers = base.layers
    spatial = [shape for name, shape in shapes.items() if is_spatial(layers[name])]
    usual = usual_shape([shape for name, shape in shapes.items() if not is_spatial(layers[name])] or spatial)
    choices = [
        choice for choice in base.spec.targets if shapes.keys() <= set(targeted(base, layers, choice, bool(spatial)))
    ]
    of_denoiser = [name for name in shapes if part_of(name) == base.spec.denoiser]
    fewest = min(choices, key=lambda choice: len(targeted(base, layers, choice, bool(spatial))), default="kohya")
    return {
        "rank": usual.rank,
        "alpha": abs(usual.alpha),
        "conv_rank": usual_shape(spatial).rank if spatial else None,
        "conv_alpha": abs(usual_shape(spatial).alpha) if spatial else None,
        "targets": fewest,
        "dora": any(shape.dora for shape in shapes.values()),
        "train_text_encoder": len(of_denoiser) < len(shapes),
    }


def usual_shape(shapes: Iterable[LoraShape]) -> LoraShape:
    return min(Counter(shapes).items(), key=lambda item: (-item[1], -item[0].rank, item[0].alpha))[0]


def in_words(shapes: Shapes, base: Base) -> str:
    layers, groups = base.layers, dict[str, list[LoraShape]]()
    for name in filter(shapes.__contains__, layers):
        noun = "3x3 convolution" if is_spatial(layers[name]) else f"{part_of(name)} layer"
        groups.setdefault(noun, []).append(shapes[name])
    return "; ".join(
        f"{counted(len(group), noun)} of rank {_span(one.rank for one in group)} and alpha"
        f" {_span(one.alpha for one in group)}"
        for noun, group in groups.items()
    )


def _span(numbers: Iterable[float]) -> str:
    ordered = sorted(numbers)
    return " to ".join(dict.fromkeys(f"{number:g}" for number in (ordered[0], ordered[-1])))


def _with_given_alphas(job: Job, base: Base, shapes: Shapes) -> Shapes:
    """The up matrices make up for another alpha, so the effect stays."""
    own, layers = settings_of(shapes, base), base.layers
    alpha = job.alpha if "alpha" in job.model_fields_set and job.alpha != own["alpha"] else None
    conv_alpha = job.conv_alpha if job.conv_alpha != own["conv_alpha"] else None
    return {
        name: replace(shape, alpha=(conv_alpha if is_spatial(layers[name]) else alpha) or shape.alpha)
        for name, shape in shapes.items()
    }
