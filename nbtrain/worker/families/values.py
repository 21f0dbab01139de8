"""Define the values that pass between a family and the rest of the worker."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Tensors = dict[str, Tensor]
"""Tokens, text states or cached latents, by name, with the batch first."""
Storage = Literal["plain", "stored", "nf4", "disk"]
"""How frozen weights are kept. `stored` is as their file has them, and `disk` is for a large text encoder."""


@dataclass(frozen=True)
class TextRules:
    """How CLIP reads a caption."""

    most_chunks: int = 3
    clip_skip: int | None = None


def joined_texts(texts: list[Tensors]) -> Tensors:
    """Join captions' conditioning into one batch.

    Shorter hidden states are padded if the family has a mask. Otherwise they are repeated whole, which does not change
    the result of attention.
    """
    if "mask" in texts[0]:
        rows = {name: [row for text in texts for row in text[name]] for name in texts[0]}
        return {name: pad_sequence(some, batch_first=True) for name, some in rows.items()}
    length = math.lcm(*(text["states"].shape[1] for text in texts))

    def lengthened(states: Tensor) -> Tensor:
        if states.shape[1] == length:
            return states
        return states.repeat(1, length // states.shape[1], 1)

    joined = {}
    for name in texts[0]:
        if name == "states":
            joined[name] = torch.cat([lengthened(text[name]) for text in texts])
        else:
            joined[name] = torch.cat([text[name] for text in texts])
    return joined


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
    references: tuple[Tensor, ...] = ()
    """The latents of the further sources, each in a shape of its own."""

    @property
    def sources(self) -> list[Tensor]:
        """Return the latents of all sources, in order."""
        if self.source is None:
            return []
        return [self.source, *self.references]

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype that the denoiser computes in, which is the text's."""
        return self.text["states"].dtype

    def rows(self, which: Tensor | slice) -> Conditioning:
        """Return the conditioning of some of the images."""
        text = {name: value[which] for name, value in self.text.items()}
        if self.source is None:
            return Conditioning(text, self.geometry[which])
        references = tuple(latents[which] for latents in self.references)
        return Conditioning(text, self.geometry[which], self.source[which], references=references)

    def with_text(self, text: Tensors, dtype: torch.dtype) -> Conditioning:
        """Return a copy with other text conditioning, cast to `dtype`."""
        return replace(self, text={name: value.to(dtype) for name, value in text.items()})

    def for_guidance(self) -> Conditioning:
        """Return twice the rows, for classifier-free guidance: first with the negative text, then with the text."""
        assert self.negative is not None
        text = joined_texts([self.negative, self.text])
        source = None
        if self.source is not None:
            source = torch.cat([self.source, self.source])
        references = tuple(torch.cat([latents, latents]) for latents in self.references)
        return Conditioning(text, torch.cat([self.geometry, self.geometry]), source, references=references)

    def for_source_guidance(self) -> Conditioning:
        """Return three times the rows: with neither the source nor the text, with the source alone, and with both."""
        assert self.negative is not None and self.source is not None
        text = joined_texts([self.negative, self.negative, self.text])
        source = torch.cat([torch.zeros_like(self.source), self.source, self.source])
        return Conditioning(text, self.geometry.repeat(3, 1), source)


@dataclass(frozen=True)
class Noised:
    """Noisy latents, their timesteps, and the target that the denoiser should predict for them."""

    latents: Tensor
    timesteps: Tensor
    target: Tensor


@dataclass(frozen=True)
class Start:
    """What sampling starts from, with one row for each picture."""

    noise: Tensor
    generators: list[torch.Generator]
    """They made the noise, and make any more that the sampler adds."""
    latents: Tensor | None = None
    """For picture to picture, the picture that the noise is added to."""


@dataclass(frozen=True)
class SamplingSettings:
    """The size of generated images, and the settings of the sampler."""

    width: int
    height: int
    steps: int
    guidance: float
    guided_share: float = 1.0
    """The share of the steps, from the first, that use guidance. The others cost half as much."""
    source_guidance: float | None = None
    sampler: str = "dpm++"
    """A key of `SAMPLERS`. The flow models have only Euler."""
    denoise: float | None = None
    """For picture to picture, the share of the steps, the last ones, that are taken."""

    def is_guided(self, step: int) -> bool:
        """Return whether the step with this index uses classifier-free guidance."""
        return self.guidance > 1 and step < self.guided_share * self.steps
