"""`FlowSpec`: what the specs of the large flow-matching transformers share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, from_source
from nbtrain.core.families.parts import clip_layers
from nbtrain.core.families.renaming import Rules
from nbtrain.core.families.spec import Config, Configs, FamilySpec, Layers, LoraKeys

Stacks = dict[str, Layers]
"""Maps a layer's name in the original code to the diffusers layers that it fuses, such as q, k and v, in order."""
SCHEDULER = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0}
DEFAULTS = {
    **from_source(DIFFUSERS_PIPELINE, sampler="euler"),
    **from_source("FLUX.1's and Krea 2's pipelines in diffusers", sample_steps=28),
    **from_source("between ShivamShrirao's Colab (12) and diffusers (100), since each is slow", num_class_images=24),
}
_RESOLUTION = 512  # the published recipes' size; 1024 px is over three times the work
_TINY_RESOLUTION = 64


@dataclass(frozen=True, kw_only=True)
class FlowSpec(FamilySpec):
    """The spec of a flow-matching transformer with billions of weights and a large text encoder."""

    denoiser: str = "transformer"
    patch: int = 2
    fixed_prediction: str | None = "flow"
    trains_whole: bool = False
    trains_text_encoders: bool = False
    streamed_parts: tuple[str, ...] = ("transformer", "text_encoder")
    has_large_text_encoder: bool = True
    denoiser_overflows_in_fp16: bool = True
    text_overflows_in_fp16: bool = True
    vae_overflows_in_fp16: bool = True
    least_activation_share: float = 0.75  # rotary positions and norms
    kohya_prefixes: dict[str, str] = field(default_factory=lambda: {"transformer": "lora_unet"})
    lora_layout: LoraKeys = "peft"
    tutorial: str = "flux_lora"
    has_distilled_guidance: bool = False
    guidance_offset: float = 0.0
    """What its pipeline adds to `guidance` to get the usual scale, at which 1 is none."""
    draws_uniformly: bool = False
    """Whether training timesteps are uniform before they are shifted. Otherwise they are logit-normal."""
    stacks: Callable[[Config], Stacks]
    other_names: Rules = field(default_factory=dict)
    """The original names of the transformer's weights that are not in `stacks`, such as its norms'."""
    fused_in_files: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Layers that some files fuse, though the original code does not. All are the last words of original names."""
    flat_in_files: tuple[str, ...] = ()
    """The ends of the original names of tables that the original code keeps as one row."""
    parts_in_file: dict[str, str] = field(default_factory=dict)
    """Other parts that the transformer's single file holds, each with its prefix."""

    def layers(self, configs: Configs) -> dict[str, Layers]:
        """Return the adaptable layers of the transformer, and of any CLIP text encoder."""
        transformer: Layers = {}
        for stack in self.stacks(configs["transformer"]).values():
            transformer |= stack
        by_part = {"transformer": transformer}
        for part in self.text_encoders:
            if part in self.kohya_prefixes:
                by_part[part] = clip_layers(configs[part])
        return by_part

    def original_layers(self, configs: Configs) -> dict[str, tuple[str, ...]]:
        """Return the paths that each layer of the original transformer fuses."""
        return {name: tuple(stack) for name, stack in self.stacks(configs["transformer"]).items()}

    def resolution(self, configs: Configs) -> int:
        """Return 512, or less for a small model."""
        usual = _RESOLUTION if self.is_full_size(configs) else _TINY_RESOLUTION
        return min(_RESOLUTION, int(configs["vae"].get("sample_size", usual)))

    def width(self, configs: Configs) -> int:
        """Return the transformer's hidden size."""
        return int(configs["transformer"]["num_attention_heads"] * configs["transformer"]["attention_head_dim"])

    def takes_negative_prompt(self, configs: Configs) -> bool:
        """Return False if the family or this model has distilled guidance."""
        return not (self.has_distilled_guidance or self.is_distilled(configs))

    def is_guided(self, guidance: float) -> bool:
        """Return whether `guidance`, counted as in the model's own pipeline, asks for any."""
        return guidance + self.guidance_offset > 1

    def config_for_file(self, config: Config, names: Collection[str]) -> Config:
        """Return the transformer's config for a file whose tensors have these `names`, without their prefix."""
        return config


def block_targets(blocks: str, **added: str) -> dict[str, str]:
    """Return a pattern of layer paths for each choice of `targets`.

    `blocks` matches the names of the lists of blocks. Each keyword is a choice, and its value matches the layers that
    it adds to the choices before it.
    """
    patterns = {}
    layers = []
    for choice, more_layers in added.items():
        layers.append(more_layers)
        patterns[choice] = rf"{blocks}\.\d+\.({'|'.join(layers)})"
    return patterns


def repeated(block: Stacks, original: str, own: str, count: int) -> Stacks:
    """Return the layers of `count` blocks, whose list is `original` in the original code and `own` in diffusers."""
    stacks: Stacks = {}
    for index in range(count):
        for name, layers in block.items():
            stacks[f"{original}.{index}.{name}"] = {f"{own}.{index}.{path}": shape for path, shape in layers.items()}
    return stacks
