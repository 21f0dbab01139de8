"""The spec of Z-Image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, MUSUBI, from_source
from nbtrain.core.families.flow import DEFAULTS, SCHEDULER, FlowSpec, Stacks, block_targets, repeated
from nbtrain.core.families.parts import FLUX1_VAE, QWEN3_4B, TEXT_SHAPES, VAE_SHAPES
from nbtrain.core.families.spec import Config, Configs, Turbo

# The sizes of the timestep embedder, which the config does not hold.
_MOST_TIME_WIDTH = 256
_TIME_HIDDEN = 1024
_TIME_FREQUENCIES = 256


@dataclass(frozen=True, kw_only=True)
class ZImageSpec(FlowSpec):
    """The spec of Z-Image, a single-stream flow transformer whose config has its own keys."""

    shape_settings: ClassVar[Config] = (
        VAE_SHAPES | TEXT_SHAPES | dict.fromkeys(["dim", "n_layers", "n_refiner_layers", "n_heads", "cap_feat_dim"])
    )

    def width(self, configs: Configs) -> int:
        """Return the transformer's hidden size."""
        return int(configs["transformer"]["dim"])

    def text_width(self, configs: Configs) -> int:
        """Return the width of a text token as the transformer receives it."""
        return int(configs["transformer"]["cap_feat_dim"])

    def latents_taken(self, configs: Configs) -> float:
        """Return how many latents the input channels hold. This config counts channels before patching."""
        return float(configs["transformer"]["in_channels"] / self.latent_channels(configs))


def _stacks(config: Config) -> Stacks:
    """Return Z-Image's layers, by their names in the original code."""
    width = config["dim"]
    patch = 4 * config["in_channels"]
    inner = int(width / 3 * 8)
    time = min(width, _MOST_TIME_WIDTH)
    block: Stacks = {
        "attention.qkv": {f"attention.to_{name}": (width, width) for name in "qkv"},
        "attention.out": {"attention.to_out.0": (width, width)},
        "feed_forward.w1": {"feed_forward.w1": (inner, width)},
        "feed_forward.w2": {"feed_forward.w2": (width, inner)},
        "feed_forward.w3": {"feed_forward.w3": (inner, width)},
    }
    modulated: Stacks = block | {"adaLN_modulation.0": {"adaLN_modulation.0": (4 * width, time)}}
    return {
        "x_embedder": {"all_x_embedder.2-1": (width, patch)},
        "cap_embedder.1": {"cap_embedder.1": (width, config["cap_feat_dim"])},
        "t_embedder.mlp.0": {"t_embedder.mlp.0": (_TIME_HIDDEN, _TIME_FREQUENCIES)},
        "t_embedder.mlp.2": {"t_embedder.mlp.2": (time, _TIME_HIDDEN)},
        "final_layer.adaLN_modulation.1": {"all_final_layer.2-1.adaLN_modulation.1": (width, time)},
        "final_layer.linear": {"all_final_layer.2-1.linear": (patch, width)},
        **repeated(modulated, "noise_refiner", "noise_refiner", config["n_refiner_layers"]),
        **repeated(block, "context_refiner", "context_refiner", config["n_refiner_layers"]),
        **repeated(modulated, "layers", "layers", config["n_layers"]),
    }


Z_IMAGE = ZImageSpec(
    name="z-image",
    title="Z-Image",
    implementation="z_image:ZImage",
    pipeline="ZImagePipeline",
    repo="Tongyi-MAI/Z-Image",
    turbo=Turbo(
        "Tongyi-MAI/Z-Image-Turbo",
        {"sample_steps": 8, "guidance": 0.0},
        training_adapter="ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors",
    ),
    terms={"license": "apache-2.0"},
    configs={
        "transformer": {
            "dim": 3840,
            "n_layers": 30,
            "n_refiner_layers": 2,
            "n_heads": 30,
            "n_kv_heads": 30,
            "in_channels": 16,
            "cap_feat_dim": 2560,
            "axes_lens": [1536, 512, 512],
        },
        "vae": FLUX1_VAE,
        "text_encoder": QWEN3_4B,
        "scheduler": SCHEDULER | {"shift": 6.0},
    },
    stacks=_stacks,
    other_names={r"attention\.norm_([qk])": r"attention.\1_norm"},
    targets=block_targets(
        r"(layers|\w+_refiner)",
        attention=r"attention\.(to_[qkv]|to_out\.0)",
        attention_ff=r"feed_forward\.w[123]",
        all="",
        kohya="",
    ),
    lora_metadata={"ss_base_model_version": "z_image"},
    implementation_link="https://github.com/Tongyi-MAI/Z-Image",
    model_architecture="Z-Image",
    token_lengths={"text_encoder": 512},
    caption_limit=("tokenizer", 500),  # its chat template takes the rest
    text_piece=32,
    needs_mixed_fp16=True,
    guidance_offset=1.0,
    defaults=DEFAULTS
    | from_source(MUSUBI, rank=32, timestep_shift=2.0)
    | from_source(DIFFUSERS_PIPELINE, guidance=5.0),
)
