"""`FamilySpec`: what is known about a family without torch or a download."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar, Literal

from nbtrain.core.default_sources import MODEL_CARD, Default, from_source

Config = dict[str, Any]
Configs = dict[str, Config]
"""A model's configs by part, as a diffusers folder has them. Those of model_index.json are under `pipeline`."""
Layers = dict[str, tuple[int, ...]]
"""The shapes of linear layers' and convolutions' weights, by their paths."""
Terms = dict[str, str]
"""A licence, in the keys of a model card: license, and for one that the Hub has no name for, its name and link."""
LoraKeys = Literal["kohya", "peft", "original"]
"""`original` is peft's layout, with the layers' names from the original code."""
_FULL_SIZE_WIDTH = 640


@dataclass(frozen=True)
class Turbo:
    """A sibling that was distilled to draw in a few steps. LoRAs are trained on the base, and can be used on it."""

    repo: str
    defaults: Config


@dataclass(frozen=True, kw_only=True)
class FamilySpec(ABC):
    """Only a spec knows the keys of its family's configs. Its methods take those of any model of the family."""

    shape_settings: ClassVar[Config]
    """The config keys that decide tensor shapes, each with the value that it has when it is left out."""

    name: str
    title: str
    implementation: str
    """The worker's class, as module:name inside `worker.families`."""
    pipeline: str
    repo: str
    configs: Configs
    """The preset's own."""
    denoiser: str
    defaults: dict[str, Default] = field(default_factory=dict)
    """Job settings whose usual value differs for this family."""
    turbo: Turbo | None = None
    tutorial: str = "sd15_lora"

    # Text and latents
    token_lengths: dict[str, int] = field(default_factory=dict)
    """For text encoders that have no length of their own."""
    other_tokenizers: dict[str, str] = field(default_factory=dict)
    """By text encoder: a tokenizer that is not named after it."""
    text_piece: int = 0
    """If a caption keeps its own length: the tokens that it is rounded up to a multiple of. It then has a `mask`."""
    caption_limit: tuple[str, int] = ("tokenizer", 75)
    """The tokenizer that reads the most of a caption, and how many of its tokens."""
    reads_in_chunks: bool = False
    """Its text comes from CLIP alone, which reads a long caption piece by piece, and has layers to skip."""
    patch: int = 1
    """The side of a token, in latent pixels, where picture and text tokens share one sequence."""
    fixed_prediction: str | None = None
    """What the model predicts, unless its scheduler's config says."""

    # What can be done with it
    trains_whole: bool = True
    trains_text_encoders: bool = True
    exports_whole_model: bool = True
    takes_other_vae: bool = True
    has_safety_checker: bool = False
    source_as: Literal["channels", "tokens"] | None = None
    """How its denoiser is given the source of a pair, if it can be."""
    source_pipeline: str | None = None
    """The one for a model that has channels for a source."""

    # Size and precision
    streamed_parts: tuple[str, ...] = ()
    """Parts that are loaded one tensor at a time, and keep 16-bit weights even when they compute in fp32."""
    has_large_text_encoder: bool = False
    """It has no room beside the denoiser, so its layers can wait on the host. Its output is cached in 16 bits."""
    denoiser_overflows_in_fp16: bool = False
    """It may, so it is watched, and a job goes on in a safer mode if it does."""
    needs_mixed_fp16: bool = False
    """It is known to, so plain fp16 is not tried."""
    text_overflows_in_fp16: bool = False
    vae_overflows_in_fp16: bool = False
    least_activation_share: float = 0.0
    """Of fp32's activations, what a half-precision pass still takes because some layers work in fp32."""

    # Files and terms
    targets: dict[str, str]
    """For each choice of `targets`: a pattern for the ends of its layers' paths."""
    convolution_targets: dict[str, str] = field(default_factory=dict)
    """What `conv_rank` adds to each choice."""
    kohya_prefixes: dict[str, str]
    """By part: how its layers' names begin in kohya's layout."""
    kohya_has_original_names: bool = True
    swapped_halves: tuple[str, ...] = ()
    """Layers whose two halves of rows the original code has the other way round."""
    lora_layout: LoraKeys = "kohya"
    lora_metadata: dict[str, str]
    """How image UIs recognise a LoRA of this family."""
    text_prefixes: dict[str, str] = field(default_factory=dict)
    """Where a single file keeps each text encoder, if the family comes in single files."""
    pipeline_defaults: Config = field(default_factory=dict)
    """What model_index.json holds besides the components, for a model that came without one."""
    implementation_link: str
    """The code that `modelspec.implementation` names."""
    model_architecture: str
    """As `modelspec.architecture` names it."""
    comfyui_reads_v_mark: bool = False
    terms: Terms
    """The preset's own, which say nothing of another model of the family."""

    @property
    def text_encoders(self) -> list[str]:
        return [part for part in self.configs if part.startswith("text_")]

    @property
    def weighted_parts(self) -> list[str]:
        return [self.denoiser, "vae", *self.text_encoders]

    @property
    def tokenizers(self) -> list[str]:
        return [
            self.other_tokenizers.get(name, name.replace("text_encoder", "tokenizer")) for name in self.text_encoders
        ]

    @property
    def is_modular(self) -> bool:
        """diffusers has it only as a modular pipeline."""
        return "Modular" in self.pipeline

    def defaults_for(self, model: str) -> dict[str, Default]:
        if self.turbo and self.names_turbo(model):
            return self.defaults | from_source(MODEL_CARD, **self.turbo.defaults)
        return self.defaults

    def names_turbo(self, model: str) -> bool:
        """Not every distilled model says so in its configs."""
        name = PurePath(model).name.lower()
        return self.turbo is not None and ("turbo" in name or name == PurePath(self.turbo.repo).name.lower())

    def is_full_size(self, configs: Configs) -> bool:
        return self.width(configs) >= _FULL_SIZE_WIDTH

    @abstractmethod
    def resolution(self, configs: Configs) -> int:
        """The side of a training picture, unless the job says."""

    @abstractmethod
    def width(self, configs: Configs) -> int:
        """The channels of the denoiser's widest layers."""

    @abstractmethod
    def layers(self, configs: Configs) -> dict[str, Layers]:
        """By part: all that a LoRA can adapt. A text encoder's paths have no `text_model` level."""

    @abstractmethod
    def original_layers(self, configs: Configs) -> dict[str, tuple[str, ...]]:
        """The denoiser's layers as the original code names them, each with the paths whose rows it stacks."""

    def recognises(self, configs: Configs) -> bool:
        """Whether a model of this spec's pipeline is of this family. Several families can share a pipeline."""
        return True

    def obstacle(self, configs: Configs) -> str | None:
        """What makes a model of the family's shape one that nbtrain would train wrongly."""
        return None

    def corrections(self, configs: Configs) -> Configs:
        """By part: the values that diffusers puts in place of stored ones."""
        return {}

    def architecture(self, configs: Configs) -> str:
        return self.model_architecture

    def takes_negative_prompt(self, configs: Configs) -> bool:
        """A model with distilled guidance makes one prediction a step, and steers away from nothing."""
        return True

    def prediction_type(self, configs: Configs) -> str:
        return self.fixed_prediction or str(configs["scheduler"].get("prediction_type", "epsilon"))

    def pixels_per_latent(self, configs: Configs) -> int:
        return 1 << (len(configs["vae"]["block_out_channels"]) - 1)

    def latent_channels(self, configs: Configs) -> int:
        return int(configs["vae"].get("latent_channels", 4))

    def latents_taken(self, configs: Configs) -> float:
        """How many pictures' worth of input channels the denoiser has. An inpainting model has over two."""
        channels = self.latent_channels(configs) * self.patch**2
        return float(configs[self.denoiser].get("in_channels", channels) / channels)

    def has_source_channels(self, configs: Configs) -> bool:
        return self.source_as == "channels" and self.latents_taken(configs) == 2

    def has_known_inputs(self, configs: Configs) -> bool:
        return self.latents_taken(configs) == 1 or self.has_source_channels(configs)

    def token_length(self, configs: Configs, encoder: str) -> int:
        return self.token_lengths.get(encoder) or int(configs[encoder].get("max_position_embeddings", 77))

    def text_width(self, configs: Configs) -> int:
        """How many numbers a token is encoded as."""
        denoiser = configs[self.denoiser]
        width = denoiser.get("cross_attention_dim") or denoiser.get("joint_attention_dim") or 0
        return int(width if isinstance(width, int) else width[0])

    def chunk_tokens(self, configs: Configs) -> int:
        """The length of an encoded caption, or of one chunk or piece of it."""
        return self.text_piece or self.token_length(configs, self.text_encoders[-1])

    def text_numbers(self, configs: Configs) -> int:
        return self.text_width(configs) * self.chunk_tokens(configs)

    def shapes(self, configs: Configs) -> list[list[Any]]:
        """Equal for two models whose tensors have the same shapes."""
        return [
            [configs[part].get(*setting) for setting in self.shape_settings.items()] for part in self.weighted_parts
        ]
