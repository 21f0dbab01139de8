"""Detect the overflows that diffusers hides when it clips a FLUX block's output to fp16's range."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

_LARGEST = torch.finfo(torch.float16).max


def expose_clipping(blocks: Iterable[nn.Module]) -> None:
    """Make the blocks return NaN in place of a clipped output, which is noticed without waiting for the device."""
    for block in blocks:
        block.register_forward_hook(lambda _block, _inputs, output: _exposed(output))


def _exposed(output: Tensor | tuple[Tensor, ...]) -> Any:
    if isinstance(output, tuple):
        return tuple(map(_exposed, output))
    return output + torch.where(vector_norm(output.detach(), torch.inf) < _LARGEST, 0.0, torch.nan)
