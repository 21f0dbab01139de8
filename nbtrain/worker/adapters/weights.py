"""Name the trained weights in the same way under every version of the libraries."""

from __future__ import annotations

from torch import nn


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that need gradients, by their stable names."""
    return {stable_name(name): weight for name, weight in module.named_parameters() if weight.requires_grad}


def stable_name(name: str) -> str:
    """Return a weight's or a layer's name without the level that some versions of transformers add."""
    return name.replace(".text_model.", ".")
