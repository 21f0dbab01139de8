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

from nbtrain.launch import events
from nbtrain.launch.tasks import Line
from nbtrain.results import sampling
from nbtrain.results.errands import Errand, SampleOrder
from nbtrain.results.painter import visiting

_THUMBNAIL = (32, 32)


def describe_step(
    line: Line,
    errand: Errand,
    lora: Path | None,
    orders: list[SampleOrder],
    photos: list[Image.Image],
    dino: Path,
    file: Path,
) -> None:
    """Save the embeddings and thumbnails of the orders' pictures, followed by those of `photos`."""
    studio = sampling.open_studio(line, errand)
    studio.use(lora, 1.0)
    # Nobody sees these pictures, so they go unscreened: a placeholder would spoil the scores.
    studio.context = studio.painter.context = replace(studio.context, job=errand.job.replace(safety_checker=False))
    images = [painting.image for order in orders for painting in studio.paint(order)] + photos
    thumbnails = np.stack([np.asarray(image.resize(_THUMBNAIL, Image.Resampling.BOX)) for image in images])
    np.savez(file, embeddings=embed(images, dino, studio.context.device), thumbnails=thumbnails)
    line.emit(events.Sampled([], sampling.held_gib(studio.context)))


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
