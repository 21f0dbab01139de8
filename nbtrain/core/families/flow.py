"""`FlowSpec`: what the specs of the large flow-matching transformers share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from nbtrain.core.default_sources import DIFFUSERS_PIPELINE, from_source
from nbtrain.core.families.parts import clip_layers
from nbtrain.core.families.spec import Config, Configs, FamilySpec, Layers, LoraKeys

Stacks = dict[str, Layers]
"""By an original layer's name: the layers of diffusers whose rows it holds, in order."""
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
    """A transformer of billions of weights, with a text encoder to match."""

    denoiser: str = "transformer"
    patch: int = 2
    fixed_prediction: str | None = "flow"
    trains_whole: bool = False
    trains_text_encoders: bool = False
    exports_whole_model: bool = False
    takes_other_vae: bool = False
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
    stacks: Callable[[Config], Stacks]

    def layers(self, configs: Configs) -> dict[str, Layers]:
        stacks = self.stacks(configs["transformer"]).values()
        clips = {part: clip_layers(configs[part]) for part in self.text_encoders if part in self.kohya_prefixes}
        return {"transformer": {path: shape for stack in stacks for path, shape in stack.items()}} | clips

    def original_layers(self, configs: Configs) -> dict[str, tuple[str, ...]]:
        return {name: tuple(stack) for name, stack in self.stacks(configs["transformer"]).items()}

    def resolution(self, configs: Configs) -> int:
        usual = _RESOLUTION if self.is_full_size(configs) else _TINY_RESOLUTION
        return min(_RESOLUTION, int(configs["vae"].get("sample_size", usual)))

    def width(self, configs: Configs) -> int:
        return int(configs["transformer"]["num_attention_heads"] * configs["transformer"]["attention_head_dim"])

    def takes_negative_prompt(self, configs: Configs) -> bool:
        return not (self.has_distilled_guidance or configs.get("pipeline", {}).get("is_distilled"))


def block_targets(blocks: str, **added: str) -> dict[str, str]:
    """Each choice adds layers of the `blocks` to those before it."""
    layers = list(added.values())
    return {choice: rf"{blocks}\.\d+\.({'|'.join(layers[: index + 1])})" for index, choice in enumerate(added)}


def repeated(block: Stacks, original: str, own: str, count: int) -> Stacks:
    """A block's layers, in a list that is called `original` in the original code and `own` in diffusers."""
    return {
        f"{original}.{index}.{name}": {f"{own}.{index}.{path}": shape for path, shape in layers.items()}
        for index in range(count)
        for name, layers in block.items()
    }
