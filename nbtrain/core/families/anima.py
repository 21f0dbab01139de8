"""The spec of Anima."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, MODEL_CARD, from_source
from nbtrain.core.families.flow import DEFAULTS, SCHEDULER, Stacks, block_targets, repeated
from nbtrain.core.families.parts import QWEN3_4B, TEXT_SHAPES
from nbtrain.core.families.qwen_vae import QWEN_VAE, QwenVaeSpec
from nbtrain.core.families.spec import Config, Configs


@dataclass(frozen=True, kw_only=True)
class AnimaSpec(QwenVaeSpec):
    """The spec of Anima, a flow transformer with a text conditioner after its text encoder."""

    shape_settings: ClassVar[Config] = (
        QWEN_VAE | TEXT_SHAPES | dict.fromkeys(["num_layers", "attention_head_dim", "text_embed_dim", "model_dim"])
    )

    def text_width(self, configs: Configs) -> int:
        """Return the width of a text token as the transformer receives it."""
        return int(configs["transformer"]["text_embed_dim"])

    def latents_taken(self, configs: Configs) -> float:
        """Return how many latents the input channels hold. This config counts channels before patching."""
        return float(configs["transformer"]["in_channels"] / self.latent_channels(configs))


def _stacks(config: Config) -> Stacks:
    """Return Anima's layers, by their names in the original code."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    small = config["adaln_lora_dim"]
    inner = int(width * config["mlp_ratio"])
    channels = config["in_channels"]
    block: Stacks = {"mlp.layer1": {"ff.net.0.proj": (inner, width)}, "mlp.layer2": {"ff.net.2": (width, inner)}}
    for original, own, read in (("self_attn", "attn1", width), ("cross_attn", "attn2", config["text_embed_dim"])):
        block[f"{original}.q_proj"] = {f"{own}.to_q": (width, width)}
        block |= {f"{original}.{name}_proj": {f"{own}.to_{name}": (width, read)} for name in "kv"}
        block[f"{original}.output_proj"] = {f"{own}.to_out.0": (width, width)}
    for number, original in enumerate(("self_attn", "cross_attn", "mlp"), 1):
        block[f"adaln_modulation_{original}.1"] = {f"norm{number}.linear_1": (small, width)}
        block[f"adaln_modulation_{original}.2"] = {f"norm{number}.linear_2": (3 * width, small)}
    return {
        "x_embedder.proj.1": {"patch_embed.proj": (width, 4 * (channels + config["concat_padding_mask"]))},
        "t_embedder.1.linear_1": {"time_embed.t_embedder.linear_1": (width, width)},
        "t_embedder.1.linear_2": {"time_embed.t_embedder.linear_2": (3 * width, width)},
        "final_layer.adaln_modulation.1": {"norm_out.linear_1": (small, width)},
        "final_layer.adaln_modulation.2": {"norm_out.linear_2": (2 * width, small)},
        "final_layer.linear": {"proj_out": (4 * channels, width)},
        **repeated(block, "blocks", "transformer_blocks", config["num_layers"]),
    }


ANIMA = AnimaSpec(
    name="anima",
    title="Anima",
    implementation="anima:Anima",
    pipeline="AnimaModularPipeline",
    repo="circlestone-labs/Anima-Base-v1.0-Diffusers",
    terms={
        "license": "other",
        "license_name": "circlestone-labs-non-commercial-license",
        "license_link": "https://huggingface.co/circlestone-labs/Anima/blob/main/LICENSE.md",
    },
    configs={
        "transformer": {
            "num_attention_heads": 16,
            "attention_head_dim": 128,
            "num_layers": 28,
            "mlp_ratio": 4.0,
            "in_channels": 16,
            "text_embed_dim": 1024,
            "adaln_lora_dim": 256,
            "rope_scale": [1.0, 4.0, 4.0],
            "concat_padding_mask": True,
            "extra_pos_embed_type": None,
        },
        "vae": QWEN_VAE,
        "text_encoder": {
            **QWEN3_4B,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "max_position_embeddings": 32768,
        },
        "text_conditioner": {"model_dim": 1024, "num_layers": 6, "num_attention_heads": 16},
        "scheduler": SCHEDULER,
    },
    stacks=_stacks,
    other_names={
        r"^time_embed\.norm": "t_embedding_norm",
        r"^transformer_blocks": "blocks",
        r"attn1": "self_attn",
        r"attn2": "cross_attn",
        r"norm_([qk])": r"\1_norm",
    },
    parts_in_file={"text_conditioner": "llm_adapter."},
    targets=block_targets(
        "transformer_blocks",
        attention=r"attn[12]\.(to_[qkv]|to_out\.0)",
        attention_ff=r"ff\.net\.(0\.proj|2)",
        all="",
        kohya="",
    ),
    lora_layout="original",  # ComfyUI knows no other names for it
    lora_metadata={"ss_base_model_version": "anima"},
    implementation_link="https://huggingface.co/circlestone-labs/Anima",
    model_architecture="anima-preview",
    streamed_parts=("transformer", "text_encoder", "text_conditioner"),
    other_tokenizers={"text_conditioner": "t5_tokenizer"},
    token_lengths={"text_encoder": 512, "text_conditioner": 512},
    caption_limit=("t5_tokenizer", 511),
    needs_mixed_fp16=True,
    defaults=DEFAULTS
    | from_source(MODEL_CARD, rank=32, learning_rate=2e-5)
    | from_source(DIFFUSERS_PIPELINE, guidance=4.0),
)
