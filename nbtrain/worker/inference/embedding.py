"""Generate images from one step of a run and embed them with DINOv2, so that the kernel can score them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from nbtrain import events
from nbtrain.tasks import Channel, Embed
from nbtrain.worker.devices import moved_to
from nbtrain.worker.inference.pipeline import opened

_THUMBNAIL = (32, 32)
_SHOWN = (256, 256)


def embed_step(request: Embed, channel: Channel) -> None:
    """Answer an `Embed` request, by saving the embeddings and thumbnails of its samples and photos."""
    with opened(request, channel) as pipeline:
        pipeline.use(request.loras)
        results = [result for order in request.orders for result in pipeline.generate(order)]
    # The placeholder of a picture that the safety checker hid would spoil the scores.
    images = [result.hidden or result.image for result in results] + request.photos
    np.savez(
        request.file,
        embeddings=embed(images, request.dino, pipeline.context.device),
        thumbnails=np.stack([np.asarray(image.resize(_THUMBNAIL, Image.Resampling.BOX)) for image in images]),
        shown=np.stack([np.asarray(ImageOps.contain(result.image, _SHOWN)) for result in results]),
    )
    channel.emit(events.Sampled([], pipeline.held_gib()))


@torch.no_grad()
def embed(images: Sequence[Image.Image], dino: Path, device: torch.device) -> np.ndarray:
    """Return each image's DINOv2 class token, normalised to length 1."""
    prepare, model = _load(dino)
    with moved_to(model, device):
        tokens = [model(prepare(image, return_tensors="pt").pixel_values.to(device)).pooler_output for image in images]
    return torch.nn.functional.normalize(torch.cat(tokens), dim=1).cpu().numpy()


@functools.cache
def _load(dino: Path) -> tuple[Any, Any]:
    from transformers import BitImageProcessorPil, Dinov2Model

    return BitImageProcessorPil.from_pretrained(dino), Dinov2Model.from_pretrained(dino).eval()
