"""Fold each 2x upsampling and its 3x3 convolution into one transposed 4x4 convolution, with 4/9 of the FLOPs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional

from nbtrain.worker.patches.patch import Patch, tiny_unet


def fold_upsamplers(frozen: nn.Module) -> None:
    """Fold the upsamplers of a frozen model. A convolution that has an adapter is left as it is."""
    for layer in frozen.modules():
        if isinstance(layer, Upsample2D) and type(layer.conv) is nn.Conv2d:
            # Neighbouring taps fall on copies of one pixel, so their weights add up.
            taps = functional.pad(layer.conv.weight.float(), (1, 1, 1, 1))
            taps = taps[:, :, 1:] + taps[:, :, :-1]
            taps = taps[..., 1:] + taps[..., :-1]
            folded = taps.flip(2, 3).transpose(0, 1).to(layer.conv.weight.dtype).contiguous()
            layer.folded = nn.Parameter(folded, requires_grad=False)
            layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, states: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
    is_doubled = output_size is None or list(output_size) == [2 * side for side in states.shape[2:]]
    if is_doubled and type(layer.conv) is nn.Conv2d:  # sampling attaches adapters later
        return functional.conv_transpose2d(states, layer.folded, layer.conv.bias, stride=2, padding=1)
    return Upsample2D.forward(layer, states, output_size)


FOLDED_UPSAMPLERS = Patch("folded upsamplers", fold_upsamplers, tiny_unet)
