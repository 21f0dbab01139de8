"""Compute a validation loss that is comparable between steps, because its photos, noise and timesteps are fixed."""

from __future__ import annotations

import torch

from nbtrain.data.photos import Photo
from nbtrain.settings.preview_spacing import VALIDATION_DRAWS
from nbtrain.worker.seeds import seed_for
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.draws import Draw
from nbtrain.worker.training.model import TrainingModel


@torch.no_grad()
def validation_loss(model: TrainingModel, batches: Batches, photos: list[Photo]) -> float:
    """Return the mean loss over photos that are spread through the set, at evenly spaced noise levels."""
    total = torch.zeros((), device=model.context.device)
    for index, photo in enumerate(spread_through(photos)):
        seed = seed_for("validation", index)
        level = (index + 0.5) / VALIDATION_DRAWS
        draw = Draw(photo, photo.caption, flipped=False, weight=1 / VALIDATION_DRAWS, seed=seed, level=level)
        total += model(batches([draw]))
    model.adapters.switch_off()
    return total.item()


def spread_through(photos: list[Photo]) -> list[Photo]:
    """Return the photos that the loss is computed on. Those of a small set come more than once."""
    stride = max(1, len(photos) // VALIDATION_DRAWS)
    return [photos[index * stride % len(photos)] for index in range(VALIDATION_DRAWS)]
