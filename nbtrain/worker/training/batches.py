"""Assemble the tensors of one forward pass. Real training and memory traces share this code."""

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
from nbtrain.worker.objectives.catalog import objective_of
from nbtrain.worker.objectives.pairs import source_names
from nbtrain.worker.sourced_text import EncoderInput
from nbtrain.worker.training.draws import Draw


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass, on the device, with one row for each image."""

    latents: Tensor
    noise: Tensor
    levels: Tensor
    """Each row's noise level, from 0 to 1."""
    weights: Tensor
    """Each row's share of the step's loss."""
    conditioning: Conditioning
    """If the text encoder is trained, its text holds token ids."""
    mask: Tensor | None = None
    """The weight of each latent pixel in the loss."""
    teacher_rows: Tensor | None = None
    """The rows whose target is the frozen base's prediction."""


@dataclass(frozen=True)
class Batches:
    """Turn draws into a `Batch`. Random numbers come from the CPU, so that every device sees the same ones."""

    context: Context
    text_of: Callable[[EncoderInput], Tensors]
    latents_of: Callable[[Photo, bool], Tensors]

    def __call__(self, draws: list[Draw]) -> Batch:
        """Build the batch for `draws`, which must all have the same shape."""
        context = self.context
        has_mask = any(draw.photo.mask for draw in draws)
        with meter.uncounted():
            columns = _joined([self._row(draw, has_mask) for draw in draws])
            inputs = [context.encoder_input(draw.caption, draw.photo, draw.flipped) for draw in draws]
            text = context.family.join_texts([self.text_of(one) for one in inputs])
            if not context.job.trains_through_text:
                text = {name: value.to(context.dtype) for name, value in text.items()}
            if context.job.prior_teacher:
                class_rows = [row for row, draw in enumerate(draws) if draw.is_class_image]
                if class_rows:
                    columns["teacher_rows"] = torch.tensor(class_rows)
        columns, text = (_to_device(group, context.device) for group in (columns, text))
        references = tuple(columns.pop(name) for name in source_names(draws[0].photo)[1:])
        conditioning = Conditioning(text, columns.pop("geometry"), columns.pop("source", None), references=references)
        return Batch(conditioning=conditioning, **columns)

    def _row(self, draw: Draw, has_mask: bool) -> Tensors:
        generator = torch.Generator().manual_seed(draw.seed)
        photo = draw.photo
        cached = self.latents_of(photo, draw.flipped)
        shape = cached["mean"].shape
        latents = cached["mean"] + cached["deviation"] * torch.randn(shape, generator=generator)
        noise = torch.randn(shape, generator=generator)
        level = torch.rand(1, generator=generator)
        if offset := self.context.job.noise_offset:
            noise += offset * torch.randn(1, shape[1], 1, 1, generator=generator)
        # Sizes are stored as width and height, and SDXL wants the height first.
        geometry = [*photo.size[::-1], *crop_corner(photo.size, photo.bucket), *photo.bucket[::-1]]
        if draw.level is not None:
            level = torch.tensor([draw.level])
        row = {
            "latents": latents,
            "noise": noise,
            "levels": level,
            "weights": torch.tensor([draw.weight]),
            "geometry": torch.tensor([geometry], dtype=torch.float32),
        }
        if photo.mask and not draw.is_class_image:
            background = self.context.job.mask_background
            row["mask"] = background + (1 - background) * cached["mask"]
        elif has_mask:  # another row of the batch has one
            row["mask"] = torch.ones(1, 1, *shape[2:])
        return row | objective_of(photo).batch_inputs(cached, draw.drops_inputs)


def _to_device(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: meter.to_device(value, device) for name, value in tensors.items()}


def _joined(rows: list[Tensors]) -> Tensors:
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
