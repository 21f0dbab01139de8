"""The values that pass between a family and the rest of the worker."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Tensors = dict[str, Tensor]
"""Tokens, text states or cached latents, by name, with the batch first."""
Storage = Literal["plain", "nf4", "disk"]
"""How frozen weights are kept. `nf4` is for the denoiser, and `disk` for a large text encoder."""


@dataclass(frozen=True)
class TextRules:
    """How CLIP reads a caption."""

    most_chunks: int = 3
    clip_skip: int | None = None


def joined_texts(texts: list[Tensors]) -> Tensors:
    """As one batch. Shorter states are masked, or else repeated whole, which attention cannot tell from once."""
    if "mask" in texts[0]:
        rows = {name: [row for text in texts for row in text[name]] for name in texts[0]}
        return {name: pad_sequence(some, batch_first=True) for name, some in rows.items()}
    length = math.lcm(*(text["states"].shape[1] for text in texts))

    def lengthened(states: Tensor) -> Tensor:
        return states if states.shape[1] == length else states.repeat(1, length // states.shape[1], 1)

    return {
        name: torch.cat([lengthened(text[name]) if name == "states" else text[name] for text in texts])
        for name in texts[0]
    }


@dataclass(frozen=True)
class Conditioning:
    """All that a denoiser is told besides the latents and the timestep, with one row for each picture."""

    text: Tensors
    geometry: Tensor
    """The original height and width, the crop's top and left, and the height and width."""
    source: Tensor | None = None
    """The latents of a picture to start from."""
    negative: Tensors | None = None
    """In sampling, the text that guidance steers away from."""

    @property
    def dtype(self) -> torch.dtype:
        """The one to compute in."""
        return self.text["states"].dtype

    def rows(self, which: Tensor | slice) -> Conditioning:
        text = {name: value[which] for name, value in self.text.items()}
        return Conditioning(text, self.geometry[which], None if self.source is None else self.source[which])

    def with_text(self, text: Tensors, dtype: torch.dtype) -> Conditioning:
        return replace(self, text={name: value.to(dtype) for name, value in text.items()})

    def for_guidance(self) -> Conditioning:
        """Twice the rows: first with the negative text, and then with the text."""
        assert self.negative is not None
        text = joined_texts([self.negative, self.text])
        source = None if self.source is None else torch.cat([self.source, self.source])
        return Conditioning(text, torch.cat([self.geometry, self.geometry]), source)

    def for_source_guidance(self) -> Conditioning:
        """Three times the rows: with neither the source nor the text, with the source, and with both."""
        assert self.negative is not None and self.source is not None
        text = joined_texts([self.negative, self.negative, self.text])
        source = torch.cat([torch.zeros_like(self.source), self.source, self.source])
        return Conditioning(text, self.geometry.repeat(3, 1), source)


@dataclass(frozen=True)
class Noised:
    latents: Tensor
    timesteps: Tensor
    target: Tensor


@dataclass(frozen=True)
class Sampler:
    width: int
    height: int
    steps: int
    guidance: float
    guided_share: float = 1.0
    """Only this share of the steps, the first, is guided. The others cost half as much."""
    source_guidance: float | None = None
    sampler: str = "dpm++"
    """The job's setting of that name. The flow models have only Euler."""

    def is_guided(self, step: int) -> bool:
        return self.guidance > 1 and step < self.guided_share * self.steps
