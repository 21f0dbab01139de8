"""Define `Adapter`, the interface through which training, sampling and export use a kind of adapter."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from nbtrain.loras.stacks import Stack

Stored = TypeVar("Stored")
"""One layer's adapter weights on the host, in a form that only their own kind of adapter looks into."""


class Switch(Protocol):
    """Turn all the adapter layers of a module on and off. They start switched off, and then act as their base."""

    dtype: torch.dtype
    """The dtype that the layers compute in."""

    def switch_on(self) -> None:
        """Apply the weights as they are at this moment. Gradients can flow back to them once."""

    def switch_off(self) -> None:
        """Stop applying the weights, and free whatever `switch_on` allocated."""


class Adapter(Protocol[Stored]):
    """One kind of adapter, for one job and its base model.

    `parts` is a module whose children are named as in the diffusers layout, such as `unet` and `text_encoder`. Weights
    and layers go by their stable names in it.
    """

    # Making the parameters

    def attach(self, parts: nn.Module) -> None:
        """Add the job's trainable parameters to the frozen `parts`."""

    def initialise(self, weights: Mapping[str, Tensor]) -> None:
        """Give the attached parameters their first values, from the job's seed. They must not change the output yet."""

    # Applying them

    def switch(self, module: nn.Module, dtype: torch.dtype) -> Switch:
        """Return the switch for the layers that are attached in `module`, of which there may be none."""

    def attach_stored(self, parts: nn.Module, stored: Mapping[str, Stored]) -> None:
        """Add layers with these weights to `parts`, for sampling."""

    def detach(self, parts: nn.Module) -> None:
        """Remove all attached layers from `parts`."""

    def merge(self, weight: Tensor, stored: Stored) -> None:
        """Change a base layer's weight in place, so that it has the adapter's effect by itself."""

    # Reading and writing

    def start_from(self, file: Path, parts: nn.Module) -> None:
        """Give the attached parameters the effect of an exported file."""

    def read_files(self, files: Stack) -> Mapping[str, Stored]:
        """Return the combined weights of exported files at their strengths, by layer."""

    def read_checkpoint(self, weights: Mapping[str, Tensor]) -> Mapping[str, Stored]:
        """Return the adapter's weights among a checkpoint's, by layer. A full fine-tune's checkpoint has none."""

    def write_file(self, weights: Mapping[str, Tensor], metadata: dict[str, str], file: Path) -> None:
        """Export a checkpoint's weights, with `metadata` and the adapter's own keys."""
