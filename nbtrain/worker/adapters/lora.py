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

from nbtrain.core.families.spec import Layers
from nbtrain.models.base import LoraShape
from nbtrain.worker.adapters.layer import LoraLayer
from nbtrain.worker.adapters.weights import stable_name


def layers_of(parts: nn.Module) -> Layers:
    """By their stable names. No weight is touched, since a stored one would be expanded."""
    layers: Layers = {}
    for path, layer in parts.named_modules():
        if isinstance(layer, nn.Linear):
            layers[stable_name(path)] = (layer.out_features, layer.in_features)
        elif isinstance(layer, nn.Conv2d):
            layers[stable_name(path)] = (layer.out_channels, layer.in_channels, *layer.kernel_size)
    return layers


def attach(module: nn.Module, shapes: Mapping[str, LoraShape]) -> None:
    """`shapes` go by the layers' stable names."""
    for path, layer in list(module.named_modules()):
        if shape := shapes.get(stable_name(path)):
            module.set_submodule(path, LoraLayer(layer, shape))


def detach(module: nn.Module) -> None:
    for path, layer in list(module.named_modules()):
        if isinstance(layer, LoraLayer):
            module.set_submodule(path, layer.base_layer)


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
