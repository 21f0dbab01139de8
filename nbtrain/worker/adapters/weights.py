"""Name the trained weights in the same way under every version of the libraries."""

from __future__ import annotations

from torch import nn

from nbtrain.core.families.spec import Layers


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that need gradients, by their stable names."""
    return {stable_name(name): weight for name, weight in module.named_parameters() if weight.requires_grad}


def stable_name(name: str) -> str:
    """Return a weight's or a layer's name without the level that some versions of transformers add."""
    return name.replace(".text_model.", ".")


def layers_of(parts: nn.Module) -> Layers:
    """Return the weight shape of every linear layer and convolution, by its stable name.

    This reads no weight, because reading a quantised one would dequantise it.
    """
    layers: Layers = {}
    for path, layer in parts.named_modules():
        if isinstance(layer, nn.Linear):
            layers[stable_name(path)] = (layer.out_features, layer.in_features)
        elif isinstance(layer, nn.Conv2d):
            layers[stable_name(path)] = (layer.out_channels, layer.in_channels, *layer.kernel_size)
    return layers
