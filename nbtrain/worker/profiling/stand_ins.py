"""Random inputs of a job's real shapes, for traces and timings. They become batches as real ones do."""

from __future__ import annotations

import torch

from nbtrain.data.photos import Companion, Photo
from nbtrain.worker.context import Context
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.training.batches import Batch, Batches
from nbtrain.worker.training.draws import Draw


def tokens(context: Context, count: int) -> Tensors:
    base = context.family.base
    return {part: torch.zeros(count, base.token_length(part), dtype=torch.long) for part in base.spec.text_encoders}


def batch(context: Context, count: int, text_shapes: dict[str, torch.Size], chunks: int = 1) -> Batch:
    """Square pictures, every second of which is a class image. Their captions have `chunks`, one fewer, and so on."""
    base, size = context.family.base, (context.setup.resolution, context.setup.resolution)

    def text_of(caption: str) -> Tensors:
        if context.job.train_text_encoder:
            return {part: ids.repeat(1, int(caption)) for part, ids in tokens(context, 1).items()}
        text = {name: torch.randn(1, *shape) for name, shape in text_shapes.items()}
        return text | {name: torch.cat([text[name]] * int(caption), 1) for name in text.keys() & {"states", "mask"}}

    def latents_of(photo: Photo, flipped: bool) -> Tensors:
        return {
            name: torch.randn(1, *base.latent_shape(*size))
            for name in ("mean", "deviation", *["source"] * base.reads_source)
        }

    photo = Photo("", "", "", "", size, size, source_picture=Companion("", "", "") if base.reads_source else None)
    draws = [
        Draw(photo, str(chunks - row % chunks), False, 1 / count, row, is_class_image=row % 2 == 1)
        for row in range(count)
    ]
    return Batches(context, text_of, latents_of)(draws)


def pass_sizes(context: Context) -> list[int]:
    images, most = context.job.images_per_step, context.setup.micro_batch
    return [min(most, images - start) for start in range(0, images, most)]
