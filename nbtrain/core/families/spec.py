"""`FamilySpec`: what is known about a family without torch or a download."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Config = dict[str, Any]


@dataclass(frozen=True)
class FamilySpec:
    name: str
    implementation: str
    pipeline: str
    repo: str
    licence: str
    configs: dict[str, Config]
    lora_metadata: dict[str, str]
    """How image UIs recognise a LoRA of this family."""
    text_prefixes: dict[str, str] = field(default_factory=dict)
    """Where a single file keeps each text encoder, if the family comes in single files."""
    pipeline_defaults: Config = field(default_factory=dict)
    """What model_index.json holds besides the components, for a model that came without one."""
    denoiser: str = "unet"
    vae_overflows_in_fp16: bool = False
    has_safety_checker: bool = False
    licence_link: str | None = None
    """For a licence that the Hub has no name for."""
    lora_layout: Literal["kohya", "peft"] = "kohya"
    prediction_type: str | None = None
    """Unless the scheduler's config says it."""
    patch: int = 1
    """The side of a token, in latent pixels, where picture and text tokens share one sequence."""
    large_parts: tuple[str, ...] = ()
    """Parts that are never held in fp32, trained or merged into, and whose activations may overflow in fp16."""
    token_lengths: dict[str, int] = field(default_factory=dict)
    """For text encoders that have no length of their own."""
    caption_limit: tuple[str, int] = ("tokenizer", 75)
    """The tokenizer that reads the most of a caption, and how many of its tokens."""
    takes_negative_prompt: bool = True
    defaults: Config = field(default_factory=dict)
    """Job settings whose usual value differs for this family."""

    @property
    def text_encoders(self) -> list[str]:
        return [part for part in self.configs if part.startswith("text_encoder")]

    @property
    def weighted_parts(self) -> list[str]:
        return [self.denoiser, "vae", *self.text_encoders]

    @property
    def tokenizers(self) -> list[str]:
        return [name.replace("text_encoder", "tokenizer") for name in self.text_encoders]
