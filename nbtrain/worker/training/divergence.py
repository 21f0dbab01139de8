"""Find the last usable checkpoint after training has diverged. Finite weights alone do not make one usable."""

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

MAX_LOSS_RATIO = 1.5
"""The highest validation loss of a usable checkpoint, relative to the untrained model's."""


@torch.no_grad()
def last_usable_step(context: Context, history: History, batches: Batches, photos: list[Photo], at_most: int) -> int:
    """Return the step of the newest usable checkpoint, up to `at_most`.

    If none is usable, return the step before the oldest, since an earlier export is not in doubt.
    """
    model = TrainingModel(context, context.load)
    untrained = validation_loss(model, batches, photos)
    while checkpoint := history.checkpoint(at_most=at_most):
        stored = TensorFiles(checkpoint.files("weights"))
        for name, weight in model.trainable.items():
            weight.copy_(stored[name])
        # If the untrained model fails too, the weights are not to blame.
        if not math.isfinite(untrained) or validation_loss(model, batches, photos) <= MAX_LOSS_RATIO * untrained:
            return checkpoint.step
        at_most = checkpoint.step - 1
    return at_most
