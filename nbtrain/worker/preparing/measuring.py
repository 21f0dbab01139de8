"""Measure photos for the audit, with one pass of DINOv2 for each."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional

from nbtrain import events
from nbtrain.auditing import pixels
from nbtrain.auditing.measures import Measures, cached_file
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.tasks import Channel, MeasurePhotos
from nbtrain.worker.preparing.captions import with_progress
from nbtrain.worker.preparing.masks import load_dino, look_at, subject_patches
from nbtrain.worker.processes import Processes

_SEEN_SIDE = 224
_DECODED_SIDE = 1024  # all but the largest photos then keep their own pixels, in which JPEG's blocks show
_POSE_GRID = 3


def measure_photos(request: MeasurePhotos, channel: Channel) -> None:
    """Answer a `MeasurePhotos` request, by saving each photo's measures in the cache."""
    channel.emit(events.Progress(Stage.LOADING))
    side = request.setup.resolution
    model = load_dino(request.dino, Processes(request.setup).device)
    reader = PhotoReader(request.job, max(side, _DECODED_SIDE))
    for photo in with_progress(request.photos, Stage.AUDITING, channel):
        measures = measure(model, reader.decoded(photo).image, side)
        measures.save(cached_file(photo.digest, side))


def measure(model: Any, image: Image.Image, side: int) -> Measures:
    """Return a photo's measures. Its sharpness is that at the area of a square of `side`."""
    small = pixels.shrunk(image, side)
    seen = look_at(model, small, _SEEN_SIDE)
    inside = subject_patches(seen)
    patches = seen.patches.view(*inside.shape, -1)
    return Measures(
        embedding=_unit(seen.embedding),
        layout=pixels.layout(small),
        subject=_unit(patches[inside].sum(0)),
        background=_unit(patches[~inside].sum(0)),
        pose=_pose(patches, inside),
        subject_share=float(inside.float().mean()),
        sharpness=pixels.sharpness(small, _in_pixels(inside, small)),
        highlights=pixels.highlights(small),
        blown_share=pixels.blown_share(small, _in_pixels(_without_outline(inside), small)),
        blockiness=pixels.blockiness(image),
    )


def _in_pixels(grid: Tensor, image: Image.Image) -> np.ndarray:
    return np.asarray(Image.fromarray(grid.numpy()).resize(image.size, Image.Resampling.NEAREST))


def _without_outline(inside: Tensor) -> Tensor:
    """Return the subject without its outer patches, which are partly backdrop. A thin subject keeps them."""
    near_backdrop = functional.max_pool2d((~inside)[None].float(), 3, 1, 1)[0].bool()
    return inside if near_backdrop.all() else ~near_backdrop


def _pose(patches: Tensor, inside: Tensor) -> np.ndarray:
    """Return how each part of the box around the subject differs from the subject as a whole."""
    differences = (patches - patches[inside].mean(0)) * inside[..., None]
    in_box = differences[inside.any(1)][:, inside.any(0)]
    return _unit(functional.adaptive_avg_pool2d(in_box.permute(2, 0, 1), _POSE_GRID).flatten()).astype(np.float16)


def _unit(vector: Tensor) -> np.ndarray:
    return functional.normalize(vector.float(), dim=0).numpy()
