"""Define `Patch`, a change to a diffusers model that is checked against the unpatched model before it is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nbtrain.core.errors import summary
from nbtrain.worker.failures import is_out_of_memory

Example = tuple[nn.Module, Callable[[], list[Tensor]]]
"""A tiny stock model, and a function that gives its output and a gradient."""
# Several times the rounding between two ways to compute the same. Newer cards round fp32's convolutions like fp16's.
_TOLERANCE = {torch.float32: 0.02, torch.float16: 0.02, torch.bfloat16: 0.12}


@dataclass(frozen=True)
class Patch:
    """A named change that must not alter results. `example` builds the model that it is checked on."""

    name: str
    apply: Callable[[nn.Module], None]
    example: Callable[[torch.device, torch.dtype], Example]

    def fault(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Return why the patch cannot be used with this diffusers on this device, or None if it can."""

        def compare() -> tuple[list[Tensor], list[Tensor]]:
            model, results = self.example(device, dtype)
            stock = results()
            self.apply(model)
            return stock, results()

        return fault_of(compare)


def fault_of(compare: Callable[[], tuple[list[Tensor], list[Tensor]]]) -> str | None:
    """Return how the two results of `compare` differ or why it failed, or None if they agree.

    `compare` returns the unpatched results first, and the patched ones second.
    """
    try:
        for expected, found in zip(*compare(), strict=True):
            gap = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
            if not gap <= _TOLERANCE[expected.dtype]:
                return f"the result is {gap:.0%} off"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {summary(error)}"
    return None


def tiny_unet(device: torch.device, dtype: torch.dtype) -> Example:
    """Build a whole tiny UNet, so that patched layers are called exactly as diffusers calls them."""
    from diffusers import UNet2DConditionModel

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        unet = UNet2DConditionModel(
            block_out_channels=(16, 16),
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            mid_block_type=None,
            layers_per_block=1,
            cross_attention_dim=16,
            attention_head_dim=2,
            norm_num_groups=2,
        )
        inputs = torch.randn(2, 4, 8, 8), torch.tensor([10.0, 900.0]), torch.randn(2, 4, 16)
    for name, weight in unet.requires_grad_(False).named_parameters():
        if ".ff." in name:
            weight *= 3  # or a fault in it would be lost beside the skip connection
    nn.Module.to(unet, device, dtype)

    def results() -> list[Tensor]:
        latents, timesteps, text = (tensor.to(device, dtype, copy=True) for tensor in inputs)
        with torch.enable_grad():
            output = unet(latents, timesteps, text.requires_grad_()).sample
            output.float().square().sum().backward()
        assert text.grad is not None
        return [output.detach(), text.grad]

    return unet, results
