"""The specs of FLUX.1 and of the two sizes of FLUX.2 klein."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import ClassVar

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, MUSUBI, from_source
from nbtrain.core.families.flow import DEFAULTS, SCHEDULER, FlowSpec, block_targets
from nbtrain.core.families.flux_layers import flux1_stacks, klein_stacks
from nbtrain.core.families.parts import FLUX1_VAE, FLUX2_VAE, QWEN3_4B, QWEN3_8B, TEXT_SHAPES, VAE_SHAPES, clip_config
from nbtrain.core.families.renaming import Rules
from nbtrain.core.families.spec import Config, Configs, Turbo

_NORM_NAMES: Rules = {
    r"^transformer_blocks(.*)attn\.norm_added_": r"double_blocks\1txt_attn.norm_",
    r"^transformer_blocks(.*)attn\.norm_": r"double_blocks\1img_attn.norm_",
    r"^single_transformer_blocks(.*)attn\.norm_": r"single_blocks\1norm_",
    r"norm_q\.weight": "norm.query_norm.scale",
    r"norm_k\.weight": "norm.key_norm.scale",
}
_KLEIN_9B_WIDTH = 4096


@dataclass(frozen=True, kw_only=True)
class FluxSpec(FlowSpec):
    """The spec of a FLUX model, which has double-stream blocks followed by single-stream ones."""

    shape_settings: ClassVar[Config] = {
        **VAE_SHAPES,
        **TEXT_SHAPES,
        **dict.fromkeys(["num_layers", "num_single_layers", "attention_head_dim", "joint_attention_dim"]),
        **dict.fromkeys(["d_model", "d_ff"]),
    }

    swapped_halves: tuple[str, ...] = ("norm_out.linear",)
    other_names: Rules = field(default_factory=lambda: _NORM_NAMES)


@dataclass(frozen=True, kw_only=True)
class Flux1Spec(FluxSpec):
    """The spec of FLUX.1."""

    def is_distilled(self, configs: Configs) -> bool:
        """Return whether this is FLUX.1-schnell, the only model of the family that takes no guidance."""
        return self.is_full_size(configs) and not configs["transformer"].get("guidance_embeds")

    def config_for_file(self, config: Config, names: Collection[str]) -> Config:
        """Return the config with a guidance embedder only if the file has one."""
        has_guidance = any("guidance_in." in name or "guidance_embedder." in name for name in names)
        return config | {"guidance_embeds": has_guidance}


@dataclass(frozen=True, kw_only=True)
class KleinSpec(FluxSpec):
    """The spec of FLUX.2 klein, whose two sizes share a pipeline."""

    def recognises(self, configs: Configs) -> bool:
        """Return whether a model is of this size. Any width but the 9B's counts as the 4B."""
        return (self.width(configs) == _KLEIN_9B_WIDTH) == (self.width(self.configs) == _KLEIN_9B_WIDTH)

    def original_vae_name(self, name: str, configs: Configs) -> str:
        """Return a VAE weight's original name. There, each 1x1 convolution belongs to one of its halves."""
        if name.startswith("quant_conv"):
            return f"encoder.{name}"
        if name.startswith("post_quant_conv"):
            return f"decoder.{name}"
        return super().original_vae_name(name, configs)


_BLOCKS = r"\w+_blocks"
_TEXT_ATTENTION = r"attn\.add_[qkv]_proj|attn\.to_add_out"
_FLOW_SCHEDULER = SCHEDULER | {"use_dynamic_shifting": True}
_FLOW_HEADS = {"num_attention_heads": 24, "attention_head_dim": 128}

KLEIN = KleinSpec(
    name="flux2-klein",
    title="FLUX.2 klein",
    implementation="klein:Klein",
    pipeline="Flux2KleinPipeline",
    repo="black-forest-labs/FLUX.2-klein-base-4B",
    turbo=Turbo("black-forest-labs/FLUX.2-klein-4B", {"sample_steps": 4, "guidance": 1.0}, "flux-2-klein-4b"),
    terms={"license": "apache-2.0"},
    configs={
        "transformer": _FLOW_HEADS
        | {"num_layers": 5, "num_single_layers": 20, "joint_attention_dim": 7680, "guidance_embeds": False},
        "vae": FLUX2_VAE,
        "text_encoder": QWEN3_4B,
        "scheduler": _FLOW_SCHEDULER,
    },
    lora_metadata={"ss_base_model_version": "flux2_klein"},
    source_as="tokens",
    most_sources=10,
    stacks=klein_stacks,
    # A single-stream block has its attention and its feed-forward in the same two matrices.
    targets=block_targets(
        _BLOCKS,
        attention=r"attn\.(to_[qkv]|to_out(\.0)?|to_qkv_mlp_proj)",
        attention_ff=r"ff\.linear_(in|out)",
        all=rf"{_TEXT_ATTENTION}|ff_context\.linear_(in|out)",
        kohya="",
    ),
    implementation_link="https://github.com/black-forest-labs/flux2",
    model_architecture="Flux.2-klein-4b",
    token_lengths={"text_encoder": 512},
    caption_limit=("tokenizer", 500),  # its chat template takes the rest
    defaults=DEFAULTS | from_source(MUSUBI, rank=32) | from_source(DIFFUSERS_PIPELINE, guidance=4.0),
)
KLEIN_9B = replace(
    KLEIN,
    name="flux2-klein-9b",
    title="FLUX.2 klein 9B",
    repo="black-forest-labs/FLUX.2-klein-base-9B",
    is_gated=True,
    turbo=Turbo("black-forest-labs/FLUX.2-klein-9B", {"sample_steps": 4, "guidance": 1.0}, "flux-2-klein-9b"),
    terms={
        "license": "other",
        "license_name": "flux-non-commercial-license",
        "license_link": "https://huggingface.co/black-forest-labs/FLUX.2-klein-base-9B/blob/main/LICENSE.md",
    },
    configs=KLEIN.configs
    | {
        "transformer": KLEIN.configs["transformer"]
        | {"num_attention_heads": 32, "num_layers": 8, "num_single_layers": 24, "joint_attention_dim": 12288},
        "text_encoder": QWEN3_8B,
    },
    lora_metadata={"ss_base_model_version": "flux2_klein_9b"},
    model_architecture="Flux.2-klein-9b",
)
FLUX1 = Flux1Spec(
    name="flux1",
    title="FLUX.1",
    implementation="flux1:Flux1",
    pipeline="FluxPipeline",
    repo="black-forest-labs/FLUX.1-dev",
    is_gated=True,
    terms={
        "license": "other",
        "license_name": "flux-1-dev-non-commercial-license",
        "license_link": "https://huggingface.co/black-forest-labs/FLUX.1-dev/blob/main/LICENSE.md",
    },
    configs={
        "transformer": _FLOW_HEADS
        | {"num_layers": 19, "num_single_layers": 38, "joint_attention_dim": 4096, "guidance_embeds": True},
        "vae": FLUX1_VAE,
        "text_encoder": clip_config(768, 12, "quick_gelu"),
        "text_encoder_2": {
            "vocab_size": 32128,
            "d_model": 4096,
            "d_ff": 10240,
            "num_layers": 24,
            "num_heads": 64,
            "feed_forward_proj": "gated-gelu",
        },
        "scheduler": _FLOW_SCHEDULER,
    },
    lora_metadata={"ss_base_model_version": "flux1"},
    stacks=flux1_stacks,
    targets=block_targets(
        _BLOCKS,
        attention=r"attn\.(to_[qkv]|to_out\.0)",
        attention_ff=r"ff\.net\.(0\.proj|2)|proj_mlp|proj_out",
        all=rf"{_TEXT_ATTENTION}|ff_context\.net\.(0\.proj|2)",
        kohya=r"norm(1|1_context)?\.linear",
    ),
    kohya_prefixes={"transformer": "lora_unet", "text_encoder": "lora_te1_text_model"},
    implementation_link="https://github.com/black-forest-labs/flux",
    model_architecture="flux-1-dev",
    streamed_parts=("transformer", "text_encoder_2"),
    token_lengths={"text_encoder_2": 512},
    caption_limit=("tokenizer_2", 511),
    has_distilled_guidance=True,
    needs_mixed_fp16=True,
    defaults=DEFAULTS
    | from_source("ai-toolkit's FLUX example", rank=16)
    | from_source(DIFFUSERS_PIPELINE, guidance=3.5),
)
