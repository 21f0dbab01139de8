"""`QwenVaeSpec`: for the transformers that work on the latents of Qwen-Image's VAE."""

from __future__ import annotations

from dataclasses import dataclass

from nbtrain.core.families.flow import FlowSpec
from nbtrain.core.families.renaming import flat_wan_vae_name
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

    def decoder_width(self, configs: Configs) -> int:
        """Return the number of channels that the VAE's decoder begins with."""
        config = QWEN_VAE | configs["vae"]
        return int((config.get("decoder_base_dim") or config["base_dim"]) * config["dim_mult"][-1])

    def original_vae_name(self, name: str, configs: Configs) -> str:
        """Return the name that one of the VAE's weights has in the original code."""
        return flat_wan_vae_name(name, (QWEN_VAE | configs["vae"])["num_res_blocks"])
