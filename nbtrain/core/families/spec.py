"""`FamilySpec`: what is known about a family without torch or a download."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar, Literal

from nbtrain.core.default_sources import MODEL_CARD, Default, from_source
from nbtrain.core.families.renaming import ldm_vae_name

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
    """A sibling model that was distilled to sample in a few steps. LoRAs trained on the base work on it too."""

    repo: str
    defaults: Config
    file_name: str = "turbo"
    """What its makers' files and repos have in their names. Its weights look just like the base's."""
    training_adapter: str | None = None
    """The Hub file of a LoRA that undoes the distillation, so that another LoRA can be trained on top of it."""


@dataclass(frozen=True, kw_only=True)
class FamilySpec(ABC):
    """The description of a model family: its architecture, capabilities, defaults and file formats.

    Only a spec knows the keys of its family's configs. Its methods take the configs of any model of the family.
    """

    shape_settings: ClassVar[Config]
    """The config keys that decide tensor shapes, each with the value that it has when it is left out."""

    name: str
    title: str
    implementation: str
    """The worker's class, as module:name inside `worker.families`."""
    pipeline: str
    other_pipelines: tuple[str, ...] = ()
    repo: str
    is_gated: bool = False
    """Whether `repo` opens only to those who have accepted its licence."""
    configs: Configs
    """The configs of the family's preset."""
    denoiser: str
    defaults: dict[str, Default] = field(default_factory=dict)
    """Job settings whose usual value differs for this family."""
    turbo: Turbo | None = None
    tutorial: str = "sd15_lora"

    # Text and latents
    token_lengths: dict[str, int] = field(default_factory=dict)
    """The sequence length of each text encoder whose config does not fix one."""
    other_tokenizers: dict[str, str] = field(default_factory=dict)
    """The tokenizer of each text encoder whose tokenizer is not named after it."""
    optional_folders: tuple[str, ...] = ()
    """Folders that a model may lack. It then has the preset's scheduler, or its tokenizer beside its text encoder."""
    text_piece: int = 0
    """If not 0, a caption is padded to a multiple of this many tokens, not to a fixed length, and has a `mask`."""
    caption_limit: tuple[str, int] = ("tokenizer", 75)
    """The tokenizer that reads the most of a caption, and how many of its tokens."""
    reads_in_chunks: bool = False
    """Whether all text encoders are CLIP, which reads a long caption in chunks and supports `clip_skip`."""
    patch: int = 1
    """The side of a token, in latent pixels, where picture and text tokens share one sequence."""
    fixed_prediction: str | None = None
    """What every model of the family predicts. If None, each model's scheduler config says."""

    # What can be done with it
    trains_whole: bool = True
    trains_text_encoders: bool = True
    has_safety_checker: bool = False
    source_as: Literal["channels", "tokens"] | None = None
    """How its denoiser is given the source of a pair, if it can be."""
    most_sources: int = 1
    encoder_sees_sources: bool = False
    """Whether the text encoder is shown a pair's sources, so that each pair's caption is encoded by itself."""
    source_layers: str | None = None
    """What the paths of the layers that run only on a source begin with."""
    source_pipeline: str | None = None
    """The diffusers pipeline of a model that has input channels for a source."""

    # Size and precision
    streamed_parts: tuple[str, ...] = ()
    """Parts that are loaded one tensor at a time, and keep 16-bit weights even when they compute in fp32."""
    has_large_text_encoder: bool = False
    """Whether the encoder is too large to sit beside the denoiser. It can be offloaded, and is cached in 16 bits."""
    denoiser_overflows_in_fp16: bool = False
    """Whether the denoiser may overflow. If so, it is monitored, and a job continues in a safer mode when it does."""
    needs_mixed_fp16: bool = False
    """Whether the denoiser is known to overflow, so that plain fp16 is not tried."""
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
    guidance_argument: str = "guidance_scale"
    """What its pipeline in diffusers calls `guidance`."""
    upsampling_blocks: str | None = None
    """The blocks of its modular pipeline, if they begin by having a language model rewrite the prompt."""
    pipeline_defaults: Config = field(default_factory=dict)
    """What model_index.json holds besides the components, for a model that came without one."""
    implementation_link: str
    """The code that `modelspec.implementation` names."""
    model_architecture: str
    """As `modelspec.architecture` names it."""
    comfyui_reads_v_mark: bool = False
    terms: Terms
    """The preset's licence. Other models of the family may have another."""

    @property
    def text_encoders(self) -> list[str]:
        """Return the names of the parts that encode text, in order."""
        return [part for part in self.configs if part.startswith("text_")]

    @property
    def weighted_parts(self) -> list[str]:
        """Return the names of all parts that have weights."""
        return [self.denoiser, "vae", *self.text_encoders]

    @property
    def tokenizers(self) -> list[str]:
        """Return the name of each text encoder's tokenizer, in the same order."""
        return [
            self.other_tokenizers.get(name, name.replace("text_encoder", "tokenizer")) for name in self.text_encoders
        ]

    @property
    def own_repos(self) -> list[str]:
        """Return the makers' repos of the preset and of its Turbo model, which share one licence."""
        if self.turbo:
            return [self.repo, self.turbo.repo]
        return [self.repo]

    @property
    def is_modular(self) -> bool:
        """Return whether diffusers has this family only as a modular pipeline."""
        return "Modular" in self.pipeline

    def defaults_for(self, is_distilled: bool) -> dict[str, Default]:
        """Return the family's defaults, with the Turbo model's sampling settings for a distilled model."""
        if self.turbo and is_distilled:
            return self.defaults | from_source(MODEL_CARD, **self.turbo.defaults)
        return self.defaults

    def names_turbo(self, model: str) -> bool:
        """Return whether the name of `model` marks it as the Turbo model. Its configs do not always say so."""
        if self.turbo is None:
            return False
        name = PurePath(model).name.lower()
        if "deturbo" in name.replace("-", "").replace("_", ""):  # a Turbo whose distillation has been trained away
            return False
        return "turbo" in name or self.turbo.file_name in name or name == PurePath(self.turbo.repo).name.lower()

    def is_distilled(self, configs: Configs) -> bool:
        """Return whether the configs say that the model was distilled to sample in a few steps."""
        pipeline = configs.get("pipeline", {})
        return bool(pipeline.get("is_distilled") or pipeline.get("sample_sigmas"))

    def is_guided(self, guidance: float) -> bool:
        """Return whether sampling at this `guidance` runs the denoiser on the negative prompt too."""
        return guidance > 1

    def is_full_size(self, configs: Configs) -> bool:
        """Return whether this is a real model, and not a small one for practice or tests."""
        return self.width(configs) >= _FULL_SIZE_WIDTH

    @abstractmethod
    def resolution(self, configs: Configs) -> int:
        """Return the default side of a training picture, in pixels."""

    @abstractmethod
    def width(self, configs: Configs) -> int:
        """Return the number of channels in the denoiser's widest layers."""

    @abstractmethod
    def layers(self, configs: Configs) -> dict[str, Layers]:
        """Return the layers that a LoRA can adapt, by part. A text encoder's paths have no `text_model` level."""

    @abstractmethod
    def original_layers(self, configs: Configs) -> dict[str, tuple[str, ...]]:
        """Return the denoiser's layer names in the original code, each with the diffusers paths that it fuses."""

    def recognises(self, configs: Configs) -> bool:
        """Return whether a model with this spec's pipeline belongs to this family. Families can share a pipeline."""
        return True

    def obstacle(self, configs: Configs) -> str | None:
        """Return why nbtrain would train this model wrongly, as words that follow its name, or None."""
        return None

    def corrections(self, configs: Configs) -> Configs:
        """Return the config values, by part, that diffusers uses in place of the stored ones."""
        return {}

    def architecture(self, configs: Configs) -> str:
        """Return the value of `modelspec.architecture` for this model."""
        return self.model_architecture

    def takes_negative_prompt(self, configs: Configs) -> bool:
        """Return whether sampling can use a negative prompt. A model with distilled guidance cannot."""
        return True

    def prediction_type(self, configs: Configs) -> str:
        """Return what the denoiser predicts, such as `epsilon`, `v_prediction` or `flow`."""
        return self.fixed_prediction or str(configs["scheduler"].get("prediction_type", "epsilon"))

    def pixels_per_latent(self, configs: Configs) -> int:
        """Return the factor by which the VAE shrinks each side of a picture."""
        return 1 << (len(configs["vae"]["block_out_channels"]) - 1)

    def size_multiple(self, configs: Configs) -> int:
        """Return the number of pixels that a picture's width and height must be a multiple of."""
        return max(8, self.pixels_per_latent(configs) * self.patch)

    def decoder_width(self, configs: Configs) -> int:
        """Return the number of channels that the VAE's decoder begins with."""
        return int(configs["vae"]["block_out_channels"][-1])

    def original_vae_name(self, name: str, configs: Configs) -> str:
        """Return the name that one of the VAE's weights has in the original code."""
        return ldm_vae_name(name, len(configs["vae"]["block_out_channels"]))

    def latent_channels(self, configs: Configs) -> int:
        """Return the number of channels in a latent."""
        return int(configs["vae"].get("latent_channels", 4))

    def latents_taken(self, configs: Configs) -> float:
        """Return how many latents the denoiser's input channels hold: usually 1, and over 2 for inpainting."""
        channels = self.latent_channels(configs) * self.patch**2
        return float(configs[self.denoiser].get("in_channels", channels) / channels)

    def has_source_channels(self, configs: Configs) -> bool:
        """Return whether the denoiser has input channels for a pair's source, as InstructPix2Pix does."""
        return self.source_as == "channels" and self.latents_taken(configs) == 2

    def has_known_inputs(self, configs: Configs) -> bool:
        """Return whether the denoiser takes only inputs that nbtrain can supply: a latent, and perhaps a source."""
        return self.latents_taken(configs) == 1 or self.has_source_channels(configs)

    def token_length(self, configs: Configs, encoder: str) -> int:
        """Return the number of tokens that the text encoder `encoder` reads at once."""
        return self.token_lengths.get(encoder) or int(configs[encoder].get("max_position_embeddings", 77))

    def text_width(self, configs: Configs) -> int:
        """Return the width of a text token as the denoiser receives it."""
        denoiser = configs[self.denoiser]
        width = denoiser.get("cross_attention_dim") or denoiser.get("joint_attention_dim") or 0
        if isinstance(width, int):
            return int(width)
        return int(width[0])  # a UNet may list one for each level

    def chunk_tokens(self, configs: Configs) -> int:
        """Return the number of tokens in an encoded caption, or in one chunk of it."""
        return self.text_piece or self.token_length(configs, self.text_encoders[-1])

    def text_numbers(self, configs: Configs) -> int:
        """Return the number of values in one encoded chunk of a caption."""
        return self.text_width(configs) * self.chunk_tokens(configs)

    def shapes(self, configs: Configs) -> list[list[Any]]:
        """Return the config values that decide tensor shapes, so that two architectures can be compared."""
        shapes = []
        for part in self.weighted_parts:
            config = configs[part].get("text_config", configs[part])  # where a model that also sees keeps them
            shapes.append([config.get(key, default) for key, default in self.shape_settings.items()])
        return shapes
