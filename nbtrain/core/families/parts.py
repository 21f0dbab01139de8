"""Configs of the parts that several families have."""

from __future__ import annotations

from nbtrain.core.families.spec import Config, Layers

VAE_SHAPES: Config = {
    "block_out_channels": None,
    "down_block_types": None,
    "up_block_types": None,
    "layers_per_block": 2,
    "latent_channels": 4,
}
TEXT_SHAPES: Config = {
    "hidden_size": None,
    "intermediate_size": None,
    "num_hidden_layers": None,
    "num_attention_heads": None,
    "vocab_size": None,
    "max_position_embeddings": 77,
}
QWEN3_4B: Config = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288}
QWEN3_VL_4B: Config = {"text_config": QWEN3_4B | {"max_position_embeddings": 262144}}
QWEN3_VL_8B: Config = {
    "text_config": QWEN3_8B | {"max_position_embeddings": 262144},
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096},
}


def clip_config(width: int, layers: int, activation: str) -> Config:
    """Return the config of a CLIP text encoder of this size."""
    return {
        "vocab_size": 49408,
        "hidden_size": width,
        "projection_dim": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "hidden_act": activation,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }


def vae_config(resolution: int) -> Config:
    """Return the config of Stable Diffusion's VAE, which other families build on."""
    return {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "sample_size": resolution,
    }


def clip_layers(config: Config) -> Layers:
    """Return the shapes of a CLIP text encoder's linear layers, by path."""
    width = config.get("hidden_size", 512)
    inner = config.get("intermediate_size", 2048)
    block = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    block |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    layers: Layers = {}
    for index in range(config.get("num_hidden_layers", 12)):
        for name, shape in block.items():
            layers[f"encoder.layers.{index}.{name}"] = shape
    return layers


FLUX1_VAE = vae_config(1024) | {
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
FLUX2_VAE = vae_config(1024) | {"latent_channels": 32}
