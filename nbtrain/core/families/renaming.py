"""Turn diffusers' names for weights into those of the original code, which single files use."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

Rules = Mapping[str, str | Callable[[re.Match[str]], str]]
"""Regular expressions, each with its replacement. They are applied in order."""

# What the two kinds of Qwen-Image's VAE share. Both come from Wan's.
_WAN_VAE: Rules = {
    r"\.norm1\.": ".residual.0.",
    r"\.conv1\.": ".residual.2.",
    r"\.norm2\.": ".residual.3.",
    r"\.conv2\.": ".residual.6.",
    r"conv_shortcut": "shortcut",
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"conv_in": "conv1",
    r"norm_out": "head.0",
    r"conv_out": "head.2",
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.1": "middle.2",
}


def renamed(name: str, rules: Rules) -> str:
    """Return `name` after applying each of the `rules` in turn."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def ldm_vae_name(name: str, levels: int) -> str:
    """Rename a weight of Stable Diffusion's VAE: "encoder.down_blocks.0.resnets.1" becomes "encoder.down.0.block.1"."""
    rules: Rules = {
        r"up_blocks\.(\d+)": lambda match: f"up.{levels - 1 - int(match[1])}",
        r"down_blocks": "down",
        r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"resnets": "block",
        r"samplers\.0": "sample",
        r"conv_shortcut": "nin_shortcut",
        r"(group|conv)_norm": "norm",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
    }
    return renamed(name, rules)


def flat_wan_vae_name(name: str, blocks: int) -> str:
    """Rename a weight of Qwen-Image's VAE, whose original code numbers the layers of all levels in one list.

    `blocks` is the config's `num_res_blocks`. A level of the decoder has one more, and then its upsampler.
    """
    level_size = blocks + 2
    rules: Rules = {
        r"down_blocks": "downsamples",
        r"up_blocks\.(\d+)\.resnets\.(\d+)": lambda match: f"upsamples.{int(match[1]) * level_size + int(match[2])}",
        r"up_blocks\.(\d+)\.upsamplers\.0": lambda match: f"upsamples.{(int(match[1]) + 1) * level_size - 1}",
    }
    return renamed(name, {**_WAN_VAE, **rules})


def nested_wan_vae_name(name: str, blocks: int) -> str:
    """Rename a weight of Qwen-Image-2.1's VAE, whose original code has a list of layers for each level."""
    rules: Rules = {
        r"down_blocks\.(\d+)\.resnets": r"downsamples.\1.downsamples",
        r"down_blocks\.(\d+)\.downsampler": rf"downsamples.\1.downsamples.{blocks}",
        r"up_blocks\.(\d+)\.resnets": r"upsamples.\1.upsamples",
        r"up_blocks\.(\d+)\.upsampler": rf"upsamples.\1.upsamples.{blocks + 1}",
    }
    return renamed(name, {**_WAN_VAE, **rules})
