"""A loss that can be read: the same pictures, noise and timesteps every time."""

from __future__ import annotations

import torch

from nbtrain.data.photos import Photo
from nbtrain.worker.seeds import seed_for
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.draws import Draw
from nbtrain.worker.training.model import TrainingModel

DRAWS = 8


@torch.no_grad()
def validation_loss(model: TrainingModel, batches: Batches, photos: list[Photo]) -> float:
    """Over photos spread through the set, at evenly spaced noise levels."""
    total = torch.zeros((), device=model.context.device)
    for index in range(DRAWS):
        photo = photos[index * max(1, len(photos) // DRAWS) % len(photos)]
        seed, level = seed_for("validation", index), (index + 0.5) / DRAWS
        total += model(batches([Draw(photo, photo.caption, False, 1 / DRAWS, seed, level=level)]))
    model.lora.switch_off()
    return total.item()
