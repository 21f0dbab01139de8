"""The spec of FLUX.3 klein."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, from_source
from nbtrain.core.families.flow import DEFAULTS, SCHEDULER, Stacks, block_targets, repeated
from nbtrain.core.families.flux import KleinSpec
from nbtrain.core.families.parts import FLUX2_VAE, QWEN3_VL_4B, TEXT_SHAPES, VAE_SHAPES
from nbtrain.core.families.spec import Config, Configs, Turbo

_TRANSFORMER = {
    "in_channels": 128,
    "num_layers": 5,
    "num_single_layers": 28,
    "attention_head_dim": 128,
    "num_attention_heads": 24,
    "joint_attention_dim": 20480,
    "timestep_channels": 256,
    "mlp_ratio": 3.0,
}
_EXAMPLE = "diffusers' example for FLUX.3 klein"


@dataclass(frozen=True, kw_only=True)
class Flux3Spec(KleinSpec):
    """The spec of FLUX.3 klein, which has FLUX.2's VAE. Picture, sources and text begin in blocks of their own."""

    shape_settings: ClassVar[Config] = VAE_SHAPES | TEXT_SHAPES | dict.fromkeys(_TRANSFORMER)

    def recognises(self, configs: Configs) -> bool:
        """Return True, since no other family has its pipelines."""
        return True

    def is_distilled(self, configs: Configs) -> bool:
        """Return whether the transformer is told where each step ends, as only the distilled one is."""
        return bool(configs["transformer"].get("flow_map"))

    def config_for_file(self, config: Config, names: Collection[str]) -> Config:
        """Return the config of the distilled model if the file has its second timestep embedder."""
        is_flow_map = any(name.startswith(("ref_time_in.", "target_timestep_embedder.")) for name in names)
        return config | {"flow_map": is_flow_map}


def _stacks(config: Config) -> Stacks:
    """Return FLUX.3's layers, by their names in the original code."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    inner = int(width * config["mlp_ratio"])
    channels = config["in_channels"]
    block: Stacks = {
        "q_proj": {"attn.to_q": (width, width)},
        "k_proj": {"attn.to_k": (width, width)},
        "v_proj": {"attn.to_v": (width, width)},
        "attn_out": {"attn.to_out.0": (width, width)},
        "mlp_in": {"ff.linear_in": (2 * inner, width)},
        "mlp_out": {"ff.linear_out": (width, inner)},
    }
    stacks: Stacks = {
        "txt_in": {"context_embedder": (width, config["joint_attention_dim"])},
        "final_layer.image.adaLN_modulation.1": {"norm_out.linear": (2 * width, width)},
        "final_layer.image.linear": {"proj_out": (channels, width)},
    }
    embedders = {"time_in": "timestep_embedder"}
    if config.get("flow_map"):
        embedders["ref_time_in"] = "target_timestep_embedder"
    for original, own in embedders.items():
        stacks[f"{original}.in_layer"] = {f"{own}.linear_1": (width, config["timestep_channels"])}
        stacks[f"{original}.out_layer"] = {f"{own}.linear_2": (width, width)}
    for stream in ("image", "image_cond", "txt"):
        for stage in ("early", "single"):
            modulation = f"{stage}_stream_modulations.{stream}"
            stacks[f"{modulation}.lin"] = {f"{modulation}.linear": (3 * width, width)}
    for stream in ("image", "image_cond"):
        stacks[f"emb_in.{stream}"] = {f"x_embedders.{stream}": (width, channels)}
        stacks |= repeated(block, f"content_mode_blocks.{stream}", f"mode_blocks.{stream}", config["num_layers"])
    stacks |= repeated(block, "txt_mode_blocks", "txt_mode_blocks", config["num_layers"])
    return stacks | repeated(block, "single_blocks", "single_transformer_blocks", config["num_single_layers"])


FLUX3 = Flux3Spec(
    name="flux3-klein",
    title="FLUX.3 klein",
    implementation="flux3:Flux3",
    pipeline="Flux3ModularPipeline",
    other_pipelines=("Flux3DistilledModularPipeline",),
    repo="black-forest-labs/flux-3-image-klein-base",
    is_gated=True,
    turbo=Turbo("black-forest-labs/flux-3-image-klein", {"sample_steps": 16, "guidance": 1.0}),
    terms={
        "license": "other",
        "license_name": "flux-kommunity-license",
        "license_link": "https://huggingface.co/black-forest-labs/flux-3-image-klein-base/blob/main/LICENSE.md",
    },
    configs={
        "transformer": _TRANSFORMER,
        "vae": FLUX2_VAE,
        "text_encoder": QWEN3_VL_4B,
        "scheduler": SCHEDULER | {"shift": 6.93},
    },
    optional_folders=("tokenizer", "scheduler"),
    stacks=_stacks,
    other_names={
        r"^mode_blocks": "content_mode_blocks",
        r"^single_transformer_blocks": "single_blocks",
        r"attn\.norm_q\.weight": "norm.query_norm.scale",
        r"attn\.norm_k\.weight": "norm.key_norm.scale",
    },
    fused_in_files={"qkv": ("q_proj", "k_proj", "v_proj")},
    targets=block_targets(
        r"(\w+_blocks|mode_blocks\.\w+)",
        attention=r"attn\.(to_[qkv]|to_out\.0)",
        attention_ff=r"ff\.linear_(in|out)",
        all="",
        kohya="",
    ),
    source_as="tokens",
    most_sources=10,
    source_layers="mode_blocks.image_cond.",
    lora_layout="original",  # ComfyUI knows no other names for it
    lora_metadata={"ss_base_model_version": "flux3_klein"},
    implementation_link="https://github.com/black-forest-labs/flux-3-image-klein",
    upsampling_blocks="Flux3AutoBlocks",
    model_architecture="Flux.3-klein",
    token_lengths={"text_encoder": 560},
    caption_limit=("tokenizer", 550),  # its chat template takes the rest
    text_piece=80,
    needs_mixed_fp16=True,
    draws_uniformly=True,
    defaults=DEFAULTS
    | from_source(_EXAMPLE, rank=32, targets="attention_ff")
    | from_source(DIFFUSERS_PIPELINE, guidance=3.5),
)
