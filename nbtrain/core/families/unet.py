"""A UNet's layers, worked out from its config, and their names in the original code."""

from __future__ import annotations

import re
from typing import Any

from nbtrain.core.families.renaming import Rules, renamed
from nbtrain.core.families.spec import Config, Layers

_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


def unet_layers(config: Config) -> Layers:
    """Return the shapes of a UNet's linear layers and convolutions, by their paths in diffusers."""
    widths = list(config["block_out_channels"])
    last = len(widths) - 1
    time = config.get("time_embedding_dim") or 4 * widths[0]
    layers: Layers = {
        "conv_in": (widths[0], config.get("in_channels", 4), 3, 3),
        "conv_out": (config.get("out_channels", 4), widths[0], 3, 3),
        "time_embedding.linear_1": (time, widths[0]),
        "time_embedding.linear_2": (time, time),
    }
    if config.get("addition_embed_type") == "text_time":
        layers["add_embedding.linear_1"] = (time, config["projection_class_embeddings_input_dim"])
        layers["add_embedding.linear_2"] = (time, time)
    depths = config.get("transformer_layers_per_block", 1)
    counts = config.get("layers_per_block", 2)

    def add_resnet(path: str, width: int, inputs: int) -> None:
        layers.update({f"{path}.conv1": (width, inputs, 3, 3), f"{path}.conv2": (width, width, 3, 3)})
        layers[f"{path}.time_emb_proj"] = (width, time)
        if inputs != width:
            layers[f"{path}.conv_shortcut"] = (width, inputs, 1, 1)

    def add_transformer(path: str, level: int, depth: int) -> None:
        width = widths[level]
        text = _at(config.get("cross_attention_dim", 1280), level)
        kernel = () if config.get("use_linear_projection") else (1, 1)
        layers[f"{path}.proj_in"] = (width, width, *kernel)
        layers[f"{path}.proj_out"] = (width, width, *kernel)
        for index in range(depth):
            for name, shape in _transformer_block(width, text).items():
                layers[f"{path}.transformer_blocks.{index}.{name}"] = shape

    skips = [widths[0]]  # the widths that the way down hands to the way up
    for level, kind in enumerate(config["down_block_types"]):
        for index in range(_at(counts, level)):
            add_resnet(f"down_blocks.{level}.resnets.{index}", widths[level], skips[-1])
            skips.append(widths[level])
            if kind == "CrossAttnDownBlock2D":
                add_transformer(f"down_blocks.{level}.attentions.{index}", level, _at(_at(depths, level), index))
        if level < last:
            layers[f"down_blocks.{level}.downsamplers.0.conv"] = (widths[level], widths[level], 3, 3)
            skips.append(widths[level])

    middle = config.get("mid_block_type", "UNetMidBlock2DCrossAttn")
    middle_resnets = {None: 0, "UNetMidBlock2D": 1}.get(middle, 2)
    for index in range(middle_resnets):
        add_resnet(f"mid_block.resnets.{index}", widths[last], widths[last])
    if middle == "UNetMidBlock2DCrossAttn":
        add_transformer("mid_block.attentions.0", last, _at(_at(depths, last), 0))

    width = widths[last]
    up_depths = config.get("reverse_transformer_layers_per_block")
    for number, kind in enumerate(config["up_block_types"]):
        level = last - number
        depth = _at(depths, level)
        if up_depths:
            depth = _at(up_depths, number)
        for index in range(_at(counts, level) + 1):
            add_resnet(f"up_blocks.{number}.resnets.{index}", widths[level], width + skips.pop())
            width = widths[level]
            if kind == "CrossAttnUpBlock2D":
                add_transformer(f"up_blocks.{number}.attentions.{index}", level, _at(depth, index))
        if level:
            layers[f"up_blocks.{number}.upsamplers.0.conv"] = (width, width, 3, 3)
    return layers


def _transformer_block(width: int, text: int) -> Layers:
    return {
        "attn1.to_q": (width, width),
        "attn1.to_k": (width, width),
        "attn1.to_v": (width, width),
        "attn1.to_out.0": (width, width),
        "attn2.to_q": (width, width),
        "attn2.to_k": (width, text),
        "attn2.to_v": (width, text),
        "attn2.to_out.0": (width, width),
        "ff.net.0.proj": (8 * width, width),
        "ff.net.2": (width, 4 * width),
    }


def _at(setting: Any, index: int) -> Any:
    """Return a config's value for one level or block. A config gives one value for all, or a list."""
    if isinstance(setting, list | tuple):
        return setting[index]
    return setting


def unet_name(name: str, config: Config) -> str:
    """Translate the name of a layer or tensor from diffusers' UNet to the original one.

    The original numbers its blocks straight through, where diffusers groups them by level. In SD1.5,
    "down_blocks.1.attentions.0" becomes "input_blocks.4.1".
    """
    per_level = _at(config.get("layers_per_block", 2), 0) + 1

    def layer(match: re.Match[str]) -> str:
        direction, level_digits, kind, index = match.groups()
        level = int(level_digits)
        if kind == "downsamplers":
            return f"input_blocks.{per_level * (level + 1)}.0"
        if kind == "upsamplers":
            # It ends the level's last block, after the resnet and any attention.
            position = 2 if "Attn" in config["up_block_types"][level] else 1
            return f"output_blocks.{per_level * (level + 1) - 1}.{position}"
        block = per_level * level + int(index)
        position = 1 if kind == "attentions" else 0
        if direction == "down":
            return f"input_blocks.{block + 1}.{position}"  # conv_in is block 0
        return f"output_blocks.{block}.{position}"

    rules: Rules = {
        r"(resnets\.\d+\.)(\w+)": lambda match: match[1] + _RESNET.get(match[2], match[2]),
        r"(downsamplers\.0)\.conv": r"\1.op",
        r"^(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)": layer,
        r"^mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
        r"^mid_block\.attentions\.0": "middle_block.1",
        r"^time_embedding\.linear_(\d)": lambda match: f"time_embed.{2 * int(match[1]) - 2}",
        r"^add_embedding\.linear_(\d)": lambda match: f"label_emb.0.{2 * int(match[1]) - 2}",
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
    }
    return renamed(name, rules)
