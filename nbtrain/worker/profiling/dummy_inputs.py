"""Make random inputs with a job's real shapes, for traces and timings. They go through the real `Batches`."""

from __future__ import annotations

from dataclasses import replace

import torch

from nbtrain.data.photos import Companion, Photo, Reference
from nbtrain.worker.context import Context
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.objectives.pairs import source_names
from nbtrain.worker.sourced_text import EncoderInput, SourcedText
from nbtrain.worker.training.batches import Batch, Batches
from nbtrain.worker.training.draws import Draw


def tokens(context: Context, count: int) -> Tensors:
    """Return `count` rows of token ids for each text encoder."""
    base = context.family.base
    return {part: torch.zeros(count, base.token_length(part), dtype=torch.long) for part in base.spec.text_encoders}


def batch(context: Context, count: int, text_shapes: dict[str, torch.Size], chunks: int = 1) -> Batch:
    """Return a batch of square images, in which every second one is a class image.

    The first caption is `chunks` chunks long, the next one fewer, and so on in a cycle.
    """
    base = context.family.base
    size = (context.setup.resolution, context.setup.resolution)

    def text_of(caption: EncoderInput) -> Tensors:
        if isinstance(caption, SourcedText):
            caption = caption.caption
        if context.job.trains_through_text:
            return {part: ids.repeat(1, int(str(caption))) for part, ids in tokens(context, 1).items()}
        text = {name: torch.randn(1, *shape) for name, shape in text_shapes.items()}
        return text | {
            name: torch.cat([text[name]] * int(str(caption)), 1) for name in text.keys() & {"states", "mask"}
        }

    def latents_of(photo: Photo, flipped: bool) -> Tensors:
        names = ["mean", "deviation"]
        if base.reads_source:
            names += source_names(photo)
        return {name: torch.randn(1, *base.latent_shape(*size)) for name in names}

    photo = Photo("", "", "", "", size, size)
    if base.reads_source:
        source = Companion("", "", "")
        photo = replace(photo, source_picture=source, references=(Reference(source, size),) * base.references)
    draws = []
    for row in range(count):
        caption = str(chunks - row % chunks)  # `text_of` reads it as the number of chunks
        draws.append(Draw(photo, caption, flipped=False, weight=1 / count, seed=row, is_class_image=row % 2 == 1))
    return Batches(context, text_of, latents_of)(draws)


def pass_sizes(context: Context) -> list[int]:
    """Return the number of images in each pass of one step."""
    images = context.job.images_per_step
    most = context.setup.micro_batch
    return [min(most, images - start) for start in range(0, images, most)]
