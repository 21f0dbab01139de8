"""Name the trained weights, and fill adapters from a seed or a file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from nbtrain.loras.fitting import open_lora
from nbtrain.loras.matrices import Adapters, Matrices
from nbtrain.loras.shapes import shapes_for
from nbtrain.models.base import Base
from nbtrain.settings.job import Job
from nbtrain.worker import meter
from nbtrain.worker.adapters.layer import LoraLayer
from nbtrain.worker.seeds import generator_for

_DOWN = ".lora_A.weight"


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {stable_name(name): weight for name, weight in module.named_parameters() if weight.requires_grad}


def stable_name(name: str) -> str:
    """A weight's or a layer's name without the level that some versions of transformers add."""
    return name.replace(".text_model.", ".")


@torch.no_grad()
def initialise(weights: Mapping[str, Tensor], seed: int) -> None:
    for name, weight in weights.items():
        if name.endswith(_DOWN):
            weight.copy_(torch.randn(weight.shape, generator=generator_for(seed, "adapter", name)) / len(weight))


def start_from(file: Path, parts: nn.Module, job: Job, base: Base) -> None:
    """Give the adapters a file's effect, whatever their own alpha."""
    fitted, shapes = open_lora(file, base), shapes_for(job, base)
    stored = fitted.shapes
    fill(parts, lambda name: fitted.matrices(name).with_alpha(shapes[name].alpha) if name in stored else None)


@torch.no_grad()
def fill(parts: nn.Module, matrices_of: Callable[[str], Matrices | None]) -> None:
    for path, layer in parts.named_modules():
        if isinstance(layer, LoraLayer) and (one := matrices_of(stable_name(path))):
            with meter.uncounted():
                lengths = None if one.lengths is None else torch.from_numpy(one.lengths)
                layer.take(torch.from_numpy(one.down), torch.from_numpy(one.up), lengths)


def adapters_of(weights: Mapping[str, Tensor], job: Job, base: Base) -> Adapters:
    """Of a checkpoint."""
    found = {}
    for name in [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]:
        lengths = weights.get(f"{name}.lora_magnitude_vector.weight")
        down, up = weights[name + _DOWN].numpy(), weights[f"{name}.lora_B.weight"].flatten(1).numpy()
        found[name] = (down, up, None if lengths is None else lengths.flatten().numpy())
    shapes = shapes_for(job, base, {name: (len(up), *down.shape[1:]) for name, (down, up, _) in found.items()})
    return {name: Matrices(down, up, shapes[name].alpha, lengths) for name, (down, up, lengths) in found.items()}
