"""The FLUX transformers' layers, worked out from their configs, under their names in the original code."""

from __future__ import annotations

from nbtrain.core.families.flow import Stacks, repeated
from nbtrain.core.families.spec import Config


def flux1_stacks(config: Config) -> Stacks:
    """Return FLUX.1's layers, by their names in the original code."""
    width = _width(config)
    double = _attention(width)
    for stream, end in (("img", ""), ("txt", "_context")):
        double[f"{stream}_mod.lin"] = {f"norm1{end}.linear": (6 * width, width)}
        double[f"{stream}_mlp.0"] = {f"ff{end}.net.0.proj": (4 * width, width)}
        double[f"{stream}_mlp.2"] = {f"ff{end}.net.2": (width, 4 * width)}
    single: Stacks = {
        "modulation.lin": {"norm.linear": (3 * width, width)},
        "linear1": double["img_attn.qkv"] | {"proj_mlp": (4 * width, width)},
        "linear2": {"proj_out": (width, 5 * width)},
    }
    summary = _embedder("vector_in", "time_text_embed.text_embedder", width, config.get("pooled_projection_dim", 768))
    return _whole(config, double, single, "time_text_embed", config.get("in_channels", 64)) | summary


def klein_stacks(config: Config) -> Stacks:
    """Return FLUX.2 klein's layers, by their names in the original code."""
    width = _width(config)
    double = _attention(width)
    inner = int(width * config.get("mlp_ratio", 3.0))
    for stream, end in (("img", ""), ("txt", "_context")):
        double[f"{stream}_mlp.0"] = {f"ff{end}.linear_in": (2 * inner, width)}
        double[f"{stream}_mlp.2"] = {f"ff{end}.linear_out": (width, inner)}
    single: Stacks = {
        "linear1": {"attn.to_qkv_mlp_proj": (3 * width + 2 * inner, width)},
        "linear2": {"attn.to_out": (width, width + inner)},
    }
    sets = {"double_stream_modulation_img": 6, "double_stream_modulation_txt": 6, "single_stream_modulation": 3}
    modulation: Stacks = {f"{name}.lin": {f"{name}.linear": (count * width, width)} for name, count in sets.items()}
    return _whole(config, double, single, "time_guidance_embed", config.get("in_channels", 128)) | modulation


def _whole(config: Config, double: Stacks, single: Stacks, embedders: str, channels: int) -> Stacks:
    """Return a whole transformer's layers, given those of one `double`-stream and one `single`-stream block."""
    width = _width(config)
    frequencies = config.get("timestep_guidance_channels", 256)
    stacks: Stacks = {
        "img_in": {"x_embedder": (width, channels)},
        "txt_in": {"context_embedder": (width, config["joint_attention_dim"])},
        "final_layer.adaLN_modulation.1": {"norm_out.linear": (2 * width, width)},
        "final_layer.linear": {"proj_out": (config.get("out_channels") or channels, width)},
        **_embedder("time_in", f"{embedders}.timestep_embedder", width, frequencies),
    }
    if config.get("guidance_embeds"):
        stacks |= _embedder("guidance_in", f"{embedders}.guidance_embedder", width, frequencies)
    stacks |= repeated(double, "double_blocks", "transformer_blocks", config["num_layers"])
    return stacks | repeated(single, "single_blocks", "single_transformer_blocks", config["num_single_layers"])


def _attention(width: int) -> Stacks:
    square = (width, width)
    return {
        "img_attn.qkv": {f"attn.to_{name}": square for name in "qkv"},
        "img_attn.proj": {"attn.to_out.0": square},
        "txt_attn.qkv": {f"attn.add_{name}_proj": square for name in "qkv"},
        "txt_attn.proj": {"attn.to_add_out": square},
    }


def _embedder(original: str, own: str, width: int, inputs: int) -> Stacks:
    return {
        f"{original}.in_layer": {f"{own}.linear_1": (width, inputs)},
        f"{original}.out_layer": {f"{own}.linear_2": (width, width)},
    }


def _width(config: Config) -> int:
    return int(config["num_attention_heads"] * config["attention_head_dim"])
