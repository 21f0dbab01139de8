"""The worker's part of scoring: draw pictures from one step, and describe them with DINOv2."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from nbtrain import events
from nbtrain.tasks import Channel, Errand, SampleOrder
from nbtrain.worker.inference import sampling
from nbtrain.worker.inference.generator import visiting

_THUMBNAIL = (32, 32)


def describe_step(
    channel: Channel,
    errand: Errand,
    lora: Path | None,
    orders: list[SampleOrder],
    photos: list[Image.Image],
    dino: Path,
    file: Path,
) -> None:
    """Save the embeddings and thumbnails of the orders' pictures, followed by those of `photos`."""
    pipeline = sampling.open_pipeline(channel, errand)
    pipeline.use(lora, 1.0)
    # Nobody sees these pictures, so they go unscreened: a placeholder would spoil the scores.
    pipeline.context = pipeline.generator.context = replace(
        pipeline.context, job=errand.job.replace(safety_checker=False)
    )
    images = [result.image for order in orders for result in pipeline.generate(order)] + photos
    thumbnails = np.stack([np.asarray(image.resize(_THUMBNAIL, Image.Resampling.BOX)) for image in images])
    np.savez(file, embeddings=embed(images, dino, pipeline.context.device), thumbnails=thumbnails)
    channel.emit(events.Sampled([], sampling.held_gib(pipeline.context)))


@torch.no_grad()
def embed(images: Sequence[Image.Image], dino: Path, device: torch.device) -> np.ndarray:
    """Each picture's class token, at unit length."""
    prepare, model = _load(dino)
    with visiting(model, device):
        tokens = [model(prepare(image, return_tensors="pt").pixel_values.to(device)).pooler_output for image in images]
    return torch.nn.functional.normalize(torch.cat(tokens), dim=1).cpu().numpy()


@functools.cache
def _load(dino: Path) -> tuple[Any, Any]:
    from transformers import BitImageProcessorPil, Dinov2Model

    return BitImageProcessorPil.from_pretrained(dino), Dinov2Model.from_pretrained(dino).eval()
