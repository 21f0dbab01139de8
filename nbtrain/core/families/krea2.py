"""The spec of Krea 2."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, MUSUBI, from_source
from nbtrain.core.families.flow import DEFAULTS, SCHEDULER, Stacks, block_targets, repeated
from nbtrain.core.families.parts import QWEN3_VL_4B, TEXT_SHAPES
from nbtrain.core.families.qwen_vae import QWEN_VAE, QwenVaeSpec
from nbtrain.core.families.spec import Config, Configs, Turbo

_TRANSFORMER = {
    "in_channels": 64,
    "num_layers": 28,
    "attention_head_dim": 128,
    "num_attention_heads": 48,
    "num_key_value_heads": 12,
    "intermediate_size": 16384,
    "timestep_embed_dim": 256,
    "text_hidden_dim": 2560,
    "num_text_layers": 12,
    "text_num_attention_heads": 20,
    "text_num_key_value_heads": 20,
    "text_intermediate_size": 6912,
    "num_layerwise_text_blocks": 2,
    "num_refiner_text_blocks": 2,
}


@dataclass(frozen=True, kw_only=True)
class Krea2Spec(QwenVaeSpec):
    """The spec of Krea 2, a flow transformer that reads several layers of its text encoder."""

    shape_settings: ClassVar[Config] = QWEN_VAE | TEXT_SHAPES | dict.fromkeys(_TRANSFORMER)

    def text_width(self, configs: Configs) -> int:
        """Return the width of a text token, over all the encoder layers that are read."""
        return int(configs["transformer"]["num_text_layers"] * configs["transformer"]["text_hidden_dim"])


def _stacks(config: Config) -> Stacks:
    """Return Krea 2's layers, by their names in the original code."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    text = config["text_hidden_dim"]
    block = _block(config, width, "")
    text_block = _block(config, text, "text_")
    stacks: Stacks = {
        "first": {"img_in": (width, config["in_channels"])},
        "tmlp.0": {"time_embed.linear_1": (width, config["timestep_embed_dim"])},
        "tmlp.2": {"time_embed.linear_2": (width, width)},
        "tproj.1": {"time_mod_proj": (6 * width, width)},
        "txtfusion.projector": {"text_fusion.projector": (1, config["num_text_layers"])},
        "txtmlp.1": {"txt_in.linear_1": (width, text)},
        "txtmlp.3": {"txt_in.linear_2": (width, width)},
        "last.linear": {"final_layer.linear": (config["in_channels"], width)},
    }
    for kind in ("layerwise", "refiner"):
        count = config[f"num_{kind}_text_blocks"]
        stacks |= repeated(text_block, f"txtfusion.{kind}_blocks", f"text_fusion.{kind}_blocks", count)
    return stacks | repeated(block, "blocks", "transformer_blocks", config["num_layers"])


def _block(config: Config, width: int, prefix: str) -> Stacks:
    shared = width // config[f"{prefix}num_attention_heads"] * config[f"{prefix}num_key_value_heads"]
    inner = config[f"{prefix}intermediate_size"]
    return {
        "attn.wq": {"attn.to_q": (width, width)},
        "attn.wk": {"attn.to_k": (shared, width)},
        "attn.wv": {"attn.to_v": (shared, width)},
        "attn.gate": {"attn.to_gate": (width, width)},
        "attn.wo": {"attn.to_out.0": (width, width)},
        "mlp.gate": {"ff.gate": (inner, width)},
        "mlp.up": {"ff.up": (inner, width)},
        "mlp.down": {"ff.down": (width, inner)},
    }


KREA2 = Krea2Spec(
    name="krea2",
    title="Krea 2",
    implementation="krea2:Krea2",
    pipeline="Krea2Pipeline",
    repo="krea/Krea-2-Raw",
    is_gated=True,
    turbo=Turbo(
        "krea/Krea-2-Turbo",
        {"sample_steps": 8, "guidance": 0.0},
        training_adapter="ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors",
    ),
    terms={
        "license": "other",
        "license_name": "krea-2-community-license",
        "license_link": "https://huggingface.co/krea/Krea-2-Turbo/blob/main/LICENSE.pdf",
    },
    configs={
        "transformer": _TRANSFORMER,
        "vae": QWEN_VAE,
        "text_encoder": QWEN3_VL_4B,
        "scheduler": SCHEDULER | {"shift": 1.0, "use_dynamic_shifting": True, "max_image_seq_len": 6400},
    },
    stacks=_stacks,
    other_names={
        r"^txt_in\.norm\.weight": "txtmlp.0.scale",
        r"^final_layer\.norm\.weight": "last.norm.scale",
        r"^final_layer\.scale_shift_table": "last.modulation.lin",
        r"^text_fusion": "txtfusion",
        r"^transformer_blocks": "blocks",
        r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
        r"scale_shift_table": "mod.lin",
    },
    flat_in_files=(".mod.lin",),
    targets=block_targets(
        "transformer_blocks",
        attention=r"attn\.(to_[qkv]|to_out\.0)",
        attention_ff=r"attn\.to_gate|ff\.(gate|up|down)",
        all="",
        kohya="",
    ),
    lora_metadata={"ss_base_model_version": "krea2"},
    implementation_link="https://huggingface.co/krea/Krea-2-Raw",
    model_architecture="Krea-2",
    token_lengths={"text_encoder": 512},
    caption_limit=("tokenizer", 507),  # its chat template takes the rest
    text_piece=32,
    guidance_offset=1.0,
    needs_mixed_fp16=True,
    defaults=DEFAULTS | from_source(MUSUBI, rank=32) | from_source(DIFFUSERS_PIPELINE, guidance=4.5),
)
