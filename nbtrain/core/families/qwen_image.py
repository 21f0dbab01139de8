"""The spec of Qwen-Image-2.1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, from_source
from nbtrain.core.families.flow import DEFAULTS, SCHEDULER, Stacks, block_targets, repeated
from nbtrain.core.families.parts import QWEN3_VL_8B, TEXT_SHAPES
from nbtrain.core.families.qwen_vae import QwenVaeSpec
from nbtrain.core.families.renaming import nested_wan_vae_name
from nbtrain.core.families.spec import Config, Configs, Turbo

_TRANSFORMER = {
    "in_channels": 64,
    "num_layers": 32,
    "attention_head_dim": 128,
    "num_attention_heads": 32,
    "context_in_dim": 4096,
    "mlp_ratio": 3,
}
_VAE = {
    "base_dim": 96,
    "decoder_base_dim": 144,
    "z_dim": 64,
    "dim_mult": [1, 2, 4, 8, 8],
    "num_res_blocks": 2,
}
_TIME_FREQUENCIES = 256


@dataclass(frozen=True, kw_only=True)
class QwenImageSpec(QwenVaeSpec):
    """The spec of Qwen-Image-2.1, a single-stream transformer with one token for each latent pixel."""

    shape_settings: ClassVar[Config] = _VAE | TEXT_SHAPES | dict.fromkeys(_TRANSFORMER)

    def text_width(self, configs: Configs) -> int:
        """Return the width of a text token as the transformer receives it."""
        return int(configs["transformer"]["context_in_dim"])

    def size_multiple(self, configs: Configs) -> int:
        """Return the side of 2x2 latent pixels, which is what one of the text encoder's picture tokens covers."""
        return 2 * self.pixels_per_latent(configs)

    def original_vae_name(self, name: str, configs: Configs) -> str:
        """Return the name that one of the VAE's weights has in the original code."""
        return nested_wan_vae_name(name, configs["vae"]["num_res_blocks"])

    def obstacle(self, configs: Configs) -> str | None:
        """Return the reason if the text and the sources are not modulated as at timestep 0."""
        if configs["transformer"].get("causal_condition", True):
            return None
        return "has causal_condition turned off"


def _stacks(config: Config) -> Stacks:
    """Return Qwen-Image-2.1's layers, by their names in ComfyUI's files. They are diffusers', but for one fusion."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    inner = width * config["mlp_ratio"]
    channels = config["in_channels"]
    in_a_block = {
        "attn.to_q": (width, width),
        "attn.to_k": (width, width),
        "attn.to_v": (width, width),
        "attn.to_out.0": (width, width),
        "img_mlp.out": (width, inner),
    }
    around_the_blocks = {
        "img_in": (width, channels),
        "txt_in.in_layer": (width, config["context_in_dim"]),
        "txt_in.out_layer": (width, width),
        "time_text_embed.timestep_embedder.linear_1": (width, _TIME_FREQUENCIES),
        "time_text_embed.timestep_embedder.linear_2": (width, width),
        "modulation.1": (4 * width, width),
        "norm_out.linear": (width, width),
        "proj_out": (channels, width),
    }
    block: Stacks = {path: {path: shape} for path, shape in in_a_block.items()}
    block["img_mlp.gate_up"] = {"img_mlp.gate_layer": (inner, width), "img_mlp.proj": (inner, width)}
    stacks: Stacks = {path: {path: shape} for path, shape in around_the_blocks.items()}
    return stacks | repeated(block, "transformer_blocks", "transformer_blocks", config["num_layers"])


QWEN_IMAGE = QwenImageSpec(
    name="qwen-image-2.1",
    title="Qwen-Image-2.1",
    implementation="qwen_image:QwenImage",
    pipeline="QwenImage21Pipeline",
    repo="Qwen/Qwen-Image-2.1",
    turbo=Turbo("Qwen/Qwen-Image-2.1-Turbo", {"sample_steps": 8, "guidance": 1.0}),
    terms={
        "license": "other",
        "license_name": "qwen-research-license",
        "license_link": "https://huggingface.co/Qwen/Qwen-Image-2.1/blob/main/LICENSE",
    },
    configs={
        "transformer": _TRANSFORMER,
        "vae": _VAE,
        "text_encoder": QWEN3_VL_8B,
        "scheduler": SCHEDULER
        | {"shift": 1.0, "use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192},
    },
    patch=1,
    stacks=_stacks,
    targets=block_targets(
        "transformer_blocks",
        attention=r"attn\.(to_[qkv]|to_out\.0)",
        attention_ff=r"img_mlp\.(gate_layer|proj|out)",
        all="",
        kohya="",
    ),
    source_as="tokens",
    most_sources=10,
    encoder_sees_sources=True,
    lora_metadata={"ss_base_model_version": "qwen_image_2.1"},
    implementation_link="https://github.com/QwenLM/Qwen-Image-2.1",
    model_architecture="Qwen-Image-2.1",
    guidance_argument="true_cfg_scale",
    other_tokenizers={"text_encoder": "processor"},
    token_lengths={"text_encoder": 512},
    caption_limit=("processor", 500),  # its chat template takes the rest
    text_piece=32,
    needs_mixed_fp16=True,
    draws_uniformly=True,
    defaults=DEFAULTS
    | from_source("diffusers' example for Qwen-Image-2.1", rank=16, timestep_shift=1.0)
    | from_source("ComfyUI's template for it", sample_steps=25)
    | from_source(DIFFUSERS_PIPELINE, guidance=1.0),
)
