"""After training has diverged, find the last checkpoint that is still of use. Finite weights do not prove that."""

from __future__ import annotations

import math

import torch

from nbtrain.data.photos import Photo
from nbtrain.runs.history import History
from nbtrain.worker.context import Context
from nbtrain.worker.tensorfiles import TensorFiles
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.validation import validation_loss

MOST_LOSS = 1.5
"""Relative to the untrained model's, on the same pictures and noise."""


@torch.no_grad()
def last_sound_step(context: Context, history: History, batches: Batches, photos: list[Photo], at_most: int) -> int:
    """If no checkpoint is sound, the step before the first of them: an earlier export is not in doubt."""
    model = TrainingModel(context, context.load)
    untrained = validation_loss(model, batches, photos)
    while checkpoint := history.checkpoint(at_most=at_most):
        stored = TensorFiles(checkpoint.files("weights"))
        for name, weight in model.trainable.items():
            weight.copy_(stored[name])
        # If the untrained model fails too, the weights are not to blame.
        if not math.isfinite(untrained) or validation_loss(model, batches, photos) <= MOST_LOSS * untrained:
            return checkpoint.step
        at_most = checkpoint.step - 1
    return at_most
