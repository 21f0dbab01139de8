"""The specs of FLUX.1 and FLUX.2 klein."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from nbtrain.core.families.flux_layers import Stacks, flux1_stacks, klein_stacks
from nbtrain.core.families.parts import TEXT_SHAPES, VAE_SHAPES, clip_config, clip_layers, vae_config
from nbtrain.core.families.spec import Config, Configs, FamilySpec, Layers

_RESOLUTION = 512  # the published recipes' size; 1024 px is over three times the work


@dataclass(frozen=True, kw_only=True)
class FlowSpec(FamilySpec):
    """A flow-matching transformer of billions of weights, with a text encoder to match."""

    shape_settings: ClassVar[Config] = {
        **VAE_SHAPES,
        **TEXT_SHAPES,
        **dict.fromkeys(["num_layers", "num_single_layers", "attention_head_dim", "joint_attention_dim"]),
        **dict.fromkeys(["d_model", "d_ff"]),
    }

    denoiser: str = "transformer"
    patch: int = 2
    fixed_prediction: str | None = "flow"
    trains_whole: bool = False
    trains_text_encoders: bool = False
    exports_whole_model: bool = False
    takes_other_vae: bool = False
    has_large_text_encoder: bool = True
    denoiser_overflows_in_fp16: bool = True
    text_overflows_in_fp16: bool = True
    vae_overflows_in_fp16: bool = True
    least_activation_share: float = 0.75  # rotary positions and norms
    lora_layout: Literal["kohya", "peft"] = "peft"
    has_distilled_guidance: bool = False
    swapped_halves: tuple[str, ...] = ("norm_out.linear",)
    stacks: Callable[[Config], Stacks]

    def layers(self, configs: Configs) -> dict[str, Layers]:
        stacks = self.stacks(configs["transformer"]).values()
        clips = {part: clip_layers(configs[part]) for part in self.text_encoders if part in self.kohya_prefixes}
        return {"transformer": {path: shape for stack in stacks for path, shape in stack.items()}} | clips

    def original_layers(self, configs: Configs) -> dict[str, tuple[str, ...]]:
        return {name: tuple(stack) for name, stack in self.stacks(configs["transformer"]).items()}

    def resolution(self, configs: Configs) -> int:
        return min(_RESOLUTION, int(configs["vae"].get("sample_size", 32)))

    def width(self, configs: Configs) -> int:
        return int(configs["transformer"]["num_attention_heads"] * configs["transformer"]["attention_head_dim"])

    def takes_negative_prompt(self, configs: Configs) -> bool:
        return not (self.has_distilled_guidance or configs.get("pipeline", {}).get("is_distilled"))


def _targets(**added: str) -> dict[str, str]:
    """Each choice adds layers of the blocks to those before it."""
    layers = list(added.values())
    return {choice: rf"\w+_blocks\.\d+\.({'|'.join(layers[: index + 1])})" for index, choice in enumerate(added)}


_TEXT_ATTENTION = r"attn\.add_[qkv]_proj|attn\.to_add_out"
_FLOW_SCHEDULER = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0, "use_dynamic_shifting": True}
_FLOW_HEADS = {"num_attention_heads": 24, "attention_head_dim": 128}
_FLOW_DEFAULTS = {"rank": 16, "sample_steps": 28, "num_class_images": 24}

KLEIN = FlowSpec(
    name="flux2-klein",
    implementation="klein:Klein",
    pipeline="Flux2KleinPipeline",
    repo="black-forest-labs/FLUX.2-klein-base-4B",
    terms={"license": "apache-2.0"},
    configs={
        "transformer": _FLOW_HEADS
        | {"num_layers": 5, "num_single_layers": 20, "joint_attention_dim": 7680, "guidance_embeds": False},
        "vae": vae_config(1024) | {"latent_channels": 32},
        "text_encoder": {
            "vocab_size": 151936,
            "hidden_size": 2560,
            "intermediate_size": 9728,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 40960,
        },
        "scheduler": _FLOW_SCHEDULER,
    },
    lora_metadata={"ss_base_model_version": "flux2_klein"},
    stacks=klein_stacks,
    # A single-stream block has its attention and its feed-forward in the same two matrices.
    targets=_targets(
        attention=r"attn\.(to_[qkv]|to_out(\.0)?|to_qkv_mlp_proj)",
        attention_ff=r"ff\.linear_(in|out)",
        all=rf"{_TEXT_ATTENTION}|ff_context\.linear_(in|out)",
        kohya="",
    ),
    kohya_prefixes={"transformer": "lora_unet"},
    implementation_link="https://github.com/black-forest-labs/flux2",
    model_architecture="Flux.2-klein-4b",
    streamed_parts=("transformer", "text_encoder"),
    token_lengths={"text_encoder": 512},
    caption_limit=("tokenizer", 500),  # its chat template takes the rest
    defaults=_FLOW_DEFAULTS | {"guidance": 4.0},
)
FLUX1 = FlowSpec(
    name="flux1",
    implementation="flux1:Flux1",
    pipeline="FluxPipeline",
    repo="black-forest-labs/FLUX.1-dev",
    terms={
        "license": "other",
        "license_name": "flux-1-dev-non-commercial-license",
        "license_link": "https://huggingface.co/black-forest-labs/FLUX.1-dev/blob/main/LICENSE.md",
    },
    configs={
        "transformer": _FLOW_HEADS
        | {"num_layers": 19, "num_single_layers": 38, "joint_attention_dim": 4096, "guidance_embeds": True},
        "vae": vae_config(1024)
        | {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
        | {"use_quant_conv": False, "use_post_quant_conv": False},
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
    targets=_targets(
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
    defaults=_FLOW_DEFAULTS | {"guidance": 3.5},
)
