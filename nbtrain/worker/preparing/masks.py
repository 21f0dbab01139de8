"""Find a photo's subject with DINOv2: the patches that the model attends to, and those that resemble them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional

from nbtrain import events
from nbtrain.core.pictures import save_png
from nbtrain.data.masks import auto_mask_file
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.tasks import Channel, FindMasks
from nbtrain.worker.preparing.captions import with_progress
from nbtrain.worker.processes import Processes

_PATCH = 14
_MEAN = (0.485, 0.456, 0.406)
_DEVIATION = (0.229, 0.224, 0.225)
_TEMPERATURE = 0.07
_SPREADS = 3
_FIRST_ROUNDS = 2
_LATER_ROUNDS = 4
_REACH = 0.4  # of the side of a square as large as the subject's core
_RIVAL = 0.6  # a region with this share of the best one's attention is kept too


@dataclass(frozen=True)
class Seen:
    """What DINOv2 makes of one photo, on the host."""

    embedding: Tensor
    """The class token."""
    patches: Tensor
    """A vector of length 1 for each patch, row by row."""
    attention: Tensor
    """The class token's attention to each patch."""
    shape: tuple[int, int]
    """The rows and columns of patches."""


def find_masks(request: FindMasks, channel: Channel) -> None:
    """Answer a `FindMasks` request, by saving each photo's mask in the cache."""
    channel.emit(events.Progress(Stage.LOADING))
    side = request.setup.resolution
    model = load_dino(request.dino, Processes(request.setup).device)
    reader = PhotoReader(request.job, side)
    for photo in with_progress(request.photos, Stage.MASKING, channel):
        save_png(subject_mask(model, reader.decoded(photo).image, side), auto_mask_file(photo.digest))


def load_dino(folder: Path, device: torch.device) -> Any:
    """Load DINOv2 in the form that can return its attention."""
    from transformers import Dinov2Model

    return Dinov2Model.from_pretrained(folder, attn_implementation="eager").to(device)


def subject_mask(model: Any, image: Image.Image, side: int) -> Image.Image:
    """Return a soft mask of the subject. The model sees the photo scaled to the area of a square of `side`."""
    kept = subject_patches(look_at(model, image, side))
    rows, columns = kept.shape
    mask = (
        Image.fromarray(kept.numpy()).convert("L").resize((columns * _PATCH, rows * _PATCH), Image.Resampling.BICUBIC)
    )
    return mask.filter(ImageFilter.GaussianBlur(_PATCH / 4))


@torch.no_grad()
def look_at(model: Any, image: Image.Image, side: int) -> Seen:
    """Run DINOv2 on the whole photo, scaled to the area of a square of `side`."""
    scale = side / (image.width * image.height) ** 0.5
    columns, rows = (min(128, max(2, round(length * scale / _PATCH))) for length in image.size)
    scaled = image.resize((columns * _PATCH, rows * _PATCH), Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(((np.array(scaled) / 255 - _MEAN) / _DEVIATION).astype(np.float32)).permute(2, 0, 1)
    output = model(pixels[None].to(model.device), output_attentions=True)
    tokens = output.last_hidden_state[0].cpu()
    attention = output.attentions[-1][0, :, 0, 1:].mean(0).cpu()
    return Seen(tokens[0], functional.normalize(tokens[1:], dim=1), attention, (rows, columns))


def subject_patches(seen: Seen) -> Tensor:
    """Return a grid that is true for the subject's patches. If no subject is found, the whole photo counts."""
    interest = _spread(seen.attention, seen.patches)
    core = _subject(seen.patches, interest > _threshold(interest), _FIRST_ROUNDS, seen.shape)
    core = _main_regions(core, interest.view(seen.shape))
    # More rounds take in the rest of a body, but also what it stands on, so they reach only so far.
    reach = round(_REACH * core.sum().item() ** 0.5)
    near = functional.max_pool2d(core[None].float(), 2 * reach + 1, 1, reach)[0].bool()
    whole = core | (near & _subject(seen.patches, core.flatten(), _LATER_ROUNDS, seen.shape))
    if not whole.any():
        return ~whole
    return _without_holes(_main_regions(whole, interest.view(seen.shape)))


def _spread(attention: Tensor, patches: Tensor) -> Tensor:
    """Spread the class token's attention from the few details that get it, such as eyes, to similar patches."""
    likeness = torch.softmax(patches @ patches.T / _TEMPERATURE, 1)
    interest = attention.clamp(max=attention.quantile(0.98))
    for _ in range(_SPREADS):
        interest = likeness @ interest
    return interest - interest.min()


def _threshold(values: Tensor) -> Tensor:
    """Return Otsu's threshold, which splits the values into the two groups that differ most."""
    ordered = values.sort().values
    below = torch.arange(1, len(values))
    sums = ordered.cumsum(0)
    above = len(values) - below
    return ordered[(below * above * (sums[:-1] / below - (sums[-1] - sums[:-1]) / above) ** 2).argmax()]


def _subject(patches: Tensor, inside: Tensor, rounds: int, shape: tuple[int, int]) -> Tensor:
    """Refine `inside` by two-means clustering of the patches, and return the smoothed result as a grid."""
    margins = inside.float()
    for _ in range(rounds):
        if inside.any() and not inside.all():
            subject, background = (functional.normalize(patches[side].mean(0), dim=0) for side in (inside, ~inside))
            margins = patches @ (subject - background)
            inside = margins > 0
    return functional.avg_pool2d(margins.view(1, *shape), 3, 1, 1, count_include_pad=False)[0] > 0


def _regions(inside: Tensor) -> Tensor:
    """Label each connected region with a number of its own, and everything outside with 0."""
    labels = torch.arange(1, inside.numel() + 1).view_as(inside).float() * inside
    while True:
        grown = functional.max_pool2d(labels[None], 3, 1, 1)[0] * inside
        if grown.equal(labels):
            return labels.long()
        labels = grown


def _main_regions(inside: Tensor, interest: Tensor) -> Tensor:
    labels = _regions(inside)
    totals = torch.bincount(labels.flatten(), (interest * inside).flatten())
    return (totals >= _RIVAL * totals.max())[labels] & inside


def _without_holes(inside: Tensor) -> Tensor:
    around = _regions(functional.pad(~inside, (1, 1, 1, 1), value=True))
    return (around != around[0, 0])[1:-1, 1:-1]
