"""Assemble one pass's tensors from the caches."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from nbtrain.data.buckets import crop_corner
from nbtrain.worker.cache import LatentCache, TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.families.family import Tensors
from nbtrain.worker.training.draws import Draw


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    noise: Tensor
    levels: Tensor
    weights: Tensor
    geometry: Tensor
    text: Tensors
    """Token ids if the text encoder is trained, and else its cached output."""
    taught: Tensor | None = None
    """The rows whose target is the frozen base's prediction."""


class Batches:
    def __init__(self, context: Context, texts: TextCache, latents: LatentCache) -> None:
        self.context, self.texts, self.latents = context, texts, latents

    def __call__(self, draws: list[Draw]) -> Batch:
        context = self.context

        def joined(tensors: list[Tensor]) -> Tensor:
            return torch.cat(tensors).to(context.device, non_blocking=context.device.type == "cuda")

        if context.job.train_text_encoder:
            texts = [context.family.tokenize([draw.caption for draw in draws])]
        else:
            texts = [self.texts[draw.caption] for draw in draws]
        latents, noise, levels, weights, geometry = (
            joined(list(column)) for column in zip(*map(self._row, draws), strict=True)
        )
        text = {name: joined([text[name] for text in texts]) for name in texts[0]}
        rows = [row for row, draw in enumerate(draws) if draw.is_class_image and context.job.prior_teacher]
        return Batch(latents, noise, levels, weights, geometry, text, joined([torch.tensor(rows)]) if rows else None)

    def _row(self, draw: Draw) -> tuple[Tensor, ...]:
        # Drawn on the CPU, so that every device sees the same numbers.
        random, photo = torch.Generator().manual_seed(draw.seed), draw.photo
        cached = self.latents[photo, draw.flipped]
        shape = cached["mean"].shape
        latents = cached["mean"] + cached["deviation"] * torch.randn(shape, generator=random)
        noise, level = torch.randn(shape, generator=random), torch.rand(1, generator=random)
        if offset := self.context.job.noise_offset:
            noise += offset * torch.randn(1, shape[1], 1, 1, generator=random)
        geometry = [*photo.size[::-1], *crop_corner(photo.size, photo.bucket), *photo.bucket[::-1]]
        return latents, noise, level, torch.tensor([draw.weight]), torch.tensor([geometry], dtype=torch.float32)
