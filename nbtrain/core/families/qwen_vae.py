"""`QwenVaeSpec`: for the transformers that work on the latents of Qwen-Image's VAE."""

from __future__ import annotations

from dataclasses import dataclass

from nbtrain.core.families.flow import FlowSpec
from nbtrain.core.families.spec import Config, Configs

QWEN_VAE: Config = {
    "base_dim": 96,
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],  # as diffusers spells it
}


@dataclass(frozen=True, kw_only=True)
class QwenVaeSpec(FlowSpec):
    """The spec of a flow transformer with Qwen-Image's VAE, whose config has its own keys."""

    def pixels_per_latent(self, configs: Configs) -> int:
        """Return the factor by which the VAE shrinks each side of a picture."""
        return 1 << (len((QWEN_VAE | configs["vae"])["dim_mult"]) - 1)

    def latent_channels(self, configs: Configs) -> int:
        """Return the number of channels in a latent."""
        return int((QWEN_VAE | configs["vae"])["z_dim"])
