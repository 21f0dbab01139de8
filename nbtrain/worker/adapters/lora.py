"""Attach LoRA layers, and run them with a third of peft's operators.

Under autocast, each layer casts its two matrices and its input on the way in, and their gradients on the way back, and
every norm runs through fp32 copies. Here all matrices are cast together, once a pass, and the frozen model runs in its
own dtype, as it does when it draws pictures.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nbtrain.core.job import Job
from nbtrain.worker.adapters.layer import LoraLayer, LoraShape
from nbtrain.worker.families.family import Family


def shapes_for(job: Job, family: Family, part: str, module: nn.Module) -> dict[str, LoraShape]:
    """The adapter that the job gives each layer of a part, by path."""
    return dict.fromkeys(family.adapter_targets(part, module, job.targets), LoraShape(job.rank, job.alpha, job.dora))


def attach(module: nn.Module, shapes: Mapping[str, LoraShape]) -> None:
    for path, shape in shapes.items():
        parent, _, name = path.rpartition(".")
        module.get_submodule(parent).add_module(name, LoraLayer(module.get_submodule(path), shape))


class Lora:
    """Switches every adapter in `module`. They are off at first."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.by_scale: dict[float, list[LoraLayer]] = defaultdict(list)
        for layer in module.modules():
            if isinstance(layer, LoraLayer):
                self.by_scale[layer.scale].append(layer)

    def switch_on(self, strength: float = 1.0) -> None:
        """Use the weights as they are now. Gradients flow back to them, once."""
        self.switch_off()
        for scale, layers in self.by_scale.items():
            downs = self._cast([layer.lora_A.weight for layer in layers], 1.0)
            ups = self._cast([layer.lora_B.weight for layer in layers], strength * scale)
            for layer, down, up in zip(layers, downs, ups, strict=True):
                layer.matrices = down, up

    def switch_off(self) -> None:
        for layers in self.by_scale.values():
            for layer in layers:
                layer.matrices = None

    def _cast(self, weights: list[Tensor], factor: float) -> list[Tensor]:
        if factor == 1 and weights[0].dtype == self.dtype:
            return weights
        joined = torch.cat([weight.flatten() for weight in weights])
        pieces = (joined if factor == 1 else joined * factor).to(self.dtype).split([one.numel() for one in weights])
        return [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]
