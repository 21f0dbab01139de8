"""Apply `init_lora` to a job: the file decides the layers, ranks and alphas, and whether text encoders train."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.text import counted
from nbtrain.loras.fitting import FittedLora, open_lora
from nbtrain.loras.shapes import is_spatial, part_of, split, targeted
from nbtrain.models.base import Base, LoraShape
from nbtrain.settings.defaults import FULL_MATRIX
from nbtrain.settings.job import Job

Shapes = dict[str, LoraShape]
_MAX_RANK = 1024
_WITHOUT_TEXT = "For a copy without that part: nbtrain.Lora(path).convert(text_encoder=False)."


@dataclass(frozen=True)
class StartingPoint:
    """A job and its base model with `init_lora` applied, and notes for the user about what that changed."""

    job: Job
    base: Base
    notes: list[str] = field(default_factory=list)


def from_init_lora(job: Job, base: Base, recorded: Shapes | None = None) -> StartingPoint:
    """Return the job with the settings that its `init_lora` implies, and the base model with that LoRA's adapters.

    A run that is under way passes the shapes that it `recorded`, and then the file is not needed.
    """
    assert job.init_lora
    file = Path(job.init_lora)
    notes = []
    if recorded:
        shapes = recorded
    else:
        try:
            fitted = open_lora(file, base)
        except UserError as error:
            raise UserError(f"init_lora: {error}", code=error.code) from None
        _require_trainable(fitted)
        shapes = _with_given_alphas(job, base, fitted.shapes)
        notes = fitted.notes

    settings = settings_of(shapes, base)
    if settings["train_text_encoder"] and not base.spec.trains_text_encoders:
        raise UserError(
            f"init_lora: {file} also adapts the text encoder, which {base.family} cannot train. {_WITHOUT_TEXT}",
            code="untrainable_text_encoder",
        )
    highest = max(shape.rank for shape in shapes.values())
    if highest > _MAX_RANK:
        raise UserError(f"init_lora: {file} has rank {highest}, over the limit of {_MAX_RANK}. Use Lora.resize on it.")
    if not recorded and job.dora:  # a DoRA's magnitudes start from the row lengths of the adapted layer
        shapes = {name: replace(shape, dora=True) for name, shape in shapes.items()}
    elif settings["dora"] != all(shape.dora for shape in shapes.values()):
        raise UserError(f"init_lora: {file} is a DoRA in some layers only. Set dora = true to make it one in all.")

    # A job may add DoRA or the text encoders, and choose other alphas. None of that changes the LoRA's effect.
    for name in ("dora", "train_text_encoder"):
        if getattr(job, name):
            settings[name] = True
    for name in ("alpha", "conv_alpha"):
        if name in job.model_fields_set:
            settings[name] = getattr(job, name)

    summary = f"{file.name} decides the layers and their ranks: {in_words(shapes, base)}."
    summary += _overruled_settings(job, settings)
    return StartingPoint(job.replace(**settings), replace(base, adapters=shapes), [summary, *notes])


def _require_trainable(fitted: FittedLora) -> None:
    """Raise `UserError` for a file that can be sampled, but not trained on as it is."""
    problem = None
    if len({shape.kind for shape in fitted.shapes.values()}) > 1:
        problem = "mixes several kinds of adapter"
    elif any(map(fitted.is_fused, fitted.names_of("lokr"))):
        problem = "is a LoKr of fused layers, which nbtrain trains apart"
    if problem:
        raise UserError(
            f"init_lora: {fitted.stored.path} {problem}, so it can be sampled but not trained on. Start a new one.",
            code="untrainable_adapter",
        )


def _overruled_settings(job: Job, settings: dict[str, Any]) -> str:
    """Return sentences about the settings that the user gave and the file overrules, or "" if there are none."""
    overruled = []
    for name in ("adapter", "rank", "conv_rank", "targets", "dora", "train_text_encoder"):
        if name in job.model_fields_set and getattr(job, name) != settings[name]:
            overruled.append(name)
    if not overruled:
        return ""
    verb = "is" if len(overruled) == 1 else "are"
    text = f" So the job's {' and '.join(overruled)} {verb} not used."
    if "train_text_encoder" in overruled:
        text += f" {_WITHOUT_TEXT}"
    return text


def settings_of(shapes: Shapes, base: Base) -> dict[str, Any]:
    """Return the job settings that come nearest to these adapters."""
    layers = base.layers
    spatial = [shape for name, shape in shapes.items() if is_spatial(layers[name])]
    linear = [shape for name, shape in shapes.items() if not is_spatial(layers[name])]
    usual = usual_shape(linear or spatial)
    conv_rank = None
    conv_alpha = None
    if spatial:
        usual_spatial = usual_shape(spatial)
        conv_rank = usual_spatial.rank
        conv_alpha = abs(usual_spatial.alpha)

    # Of the values of `targets` that cover every adapted layer, take the one that selects the fewest.
    layer_counts = {}
    for targets in base.spec.targets:
        selected = set(targeted(base, layers, targets, with_convolutions=bool(spatial)))
        if shapes.keys() <= selected:
            layer_counts[targets] = len(selected)
    narrowest = min(layer_counts, key=lambda targets: layer_counts[targets], default="kohya")

    lokr_factor = -1
    if any(shape.small not in (None, _evenest(layers[name])) for name, shape in shapes.items()):
        lokr_factor = max(max(shape.small or (1,)) for shape in shapes.values())

    return {
        "adapter": usual.kind,
        "lokr_factor": lokr_factor,
        "rank": usual.rank,
        "alpha": abs(usual.alpha),
        "conv_rank": conv_rank,
        "conv_alpha": conv_alpha,
        "targets": narrowest,
        "dora": any(shape.dora for shape in shapes.values()),
        "train_text_encoder": any(part_of(name) != base.spec.denoiser for name in shapes),
    }


def _evenest(weight: tuple[int, ...]) -> tuple[int, int]:
    """Return the size of a LoKr's small matrix at the factor -1."""
    return split(weight[0], -1), split(weight[1], -1)


def usual_shape(shapes: Iterable[LoraShape]) -> LoraShape:
    """Return the most common shape. A tie goes to the higher rank, and then to the lower alpha."""
    counts = Counter(replace(shape, small=None) for shape in shapes)
    return max(counts, key=lambda shape: (counts[shape], shape.rank, -shape.alpha))


def in_words(shapes: Shapes, base: Base) -> str:
    """Return a summary of adapters, such as "128 unet layers of rank 4 to 16 and alpha 8"."""
    groups: dict[str, list[LoraShape]] = {}
    for name, weight in base.layers.items():
        if name not in shapes:
            continue
        noun = "3x3 convolution" if is_spatial(weight) else f"{part_of(name)} layer"
        groups.setdefault(noun, []).append(shapes[name])

    phrases = []
    for noun, group in groups.items():
        ranks = _range_text([shape.rank for shape in group])
        alphas = _range_text([shape.alpha for shape in group])
        if all(shape.small and shape.rank == FULL_MATRIX for shape in group):
            phrases.append(f"{counted(len(group), noun)} with full matrices")
        else:
            phrases.append(f"{counted(len(group), noun)} of rank {ranks} and alpha {alphas}")
    return "; ".join(phrases)


def _range_text(numbers: list[float]) -> str:
    lowest = f"{min(numbers):g}"
    highest = f"{max(numbers):g}"
    if lowest == highest:
        return lowest
    return f"{lowest} to {highest}"


def _with_given_alphas(job: Job, base: Base, shapes: Shapes) -> Shapes:
    """Return the shapes with the alphas that the user gave. The worker rescales the up matrices to keep the effect."""
    from_file = settings_of(shapes, base)
    changes_alpha = "alpha" in job.model_fields_set and job.alpha != from_file["alpha"]
    changes_conv_alpha = job.conv_alpha != from_file["conv_alpha"]
    layers = base.layers
    changed = dict(shapes)
    for name, shape in shapes.items():
        if shape.small and shape.rank == FULL_MATRIX:
            continue  # it has no alpha
        if is_spatial(layers[name]):
            if changes_conv_alpha and job.conv_alpha:
                changed[name] = replace(shape, alpha=job.conv_alpha)
        elif changes_alpha and job.alpha:
            changed[name] = replace(shape, alpha=job.alpha)
    return changed
