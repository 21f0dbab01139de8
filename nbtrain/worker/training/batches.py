"""Assemble one pass's tensors. Training and traces both do it here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtrain.data.images.buckets import crop_corner
from nbtrain.data.photos import Photo
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.families.values import Conditioning, Tensors
from nbtrain.worker.training.draws import Draw


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    noise: Tensor
    levels: Tensor
    weights: Tensor
    given: Conditioning
    """Its text is token ids if the text encoder is trained."""
    mask: Tensor | None = None
    """The loss's weight at each place."""
    taught: Tensor | None = None
    """The rows whose target is the frozen base's prediction."""


@dataclass(frozen=True)
class Batches:
    """Rows are drawn on the CPU, so that every device sees the same numbers."""

    context: Context
    text_of: Callable[[str], Tensors]
    latents_of: Callable[[Photo, bool], Tensors]

    def __call__(self, draws: list[Draw]) -> Batch:
        context, has_mask = self.context, any(draw.photo.mask for draw in draws)
        with meter.uncounted():
            columns = _joined([self._row(draw, has_mask) for draw in draws])
            text = context.family.join_texts([self.text_of(draw.caption) for draw in draws])
            if not context.job.train_text_encoder:
                text = {name: value.to(context.dtype) for name, value in text.items()}
            if taught := [row for row, draw in enumerate(draws) if draw.is_class_image and context.job.prior_teacher]:
                columns["taught"] = torch.tensor(taught)
        columns, text = (
            {name: meter.to_device(value, context.device) for name, value in group.items()} for group in (columns, text)
        )
        given = Conditioning(text, columns.pop("geometry"), columns.pop("source", None))
        return Batch(given=given, **columns)

    def _row(self, draw: Draw, has_mask: bool) -> Tensors:
        random, photo = torch.Generator().manual_seed(draw.seed), draw.photo
        cached = self.latents_of(photo, draw.flipped)
        shape = cached["mean"].shape
        latents = cached["mean"] + cached["deviation"] * torch.randn(shape, generator=random)
        noise, level = torch.randn(shape, generator=random), torch.rand(1, generator=random)
        if offset := self.context.job.noise_offset:
            noise += offset * torch.randn(1, shape[1], 1, 1, generator=random)
        geometry = [*photo.size[::-1], *crop_corner(photo.size, photo.bucket), *photo.bucket[::-1]]
        row = {
            "latents": latents,
            "noise": noise,
            "levels": level if draw.level is None else torch.tensor([draw.level]),
            "weights": torch.tensor([draw.weight]),
            "geometry": torch.tensor([geometry], dtype=torch.float32),
        }
        if has_mask:
            outside, is_masked = self.context.job.mask_background, photo.mask and not draw.is_class_image
            row["mask"] = outside + (1 - outside) * cached["mask"] if is_masked else torch.ones(1, 1, *shape[2:])
        if photo.is_paired:
            row["source"] = cached["source"] * (not draw.has_blank_source)
        return row


def _joined(rows: list[Tensors]) -> Tensors:
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
