"""Check that the gradient in fp16 agrees with the one in fp32, on the job's own weights.

A gradient can be finite and still wrong, so watching for overflows is not enough.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from nbtrain.core.errors import Fp16OverflowError
from nbtrain.data.photos import Photo
from nbtrain.worker import meter
from nbtrain.worker.failures import is_out_of_memory
from nbtrain.worker.families.storage import NarrowLinear, StoredLinear
from nbtrain.worker.seeds import seed_for
from nbtrain.worker.training.batches import Batch, Batches
from nbtrain.worker.training.draws import Draw
from nbtrain.worker.training.model import TrainingModel, recomputed

MAX_GRADIENT_ERROR = 0.05
"""The largest relative error that is allowed: the norm of the difference over the norm of fp32's gradient."""
MIN_LOSS_SCALE = 2.0**7
"""Below it, much of a gradient is too small for fp16."""
_FIRST_LOSS_SCALE = 2.0**16
_MIN_WEIGHT = 2.0**-12  # a matrix with nothing larger has lost digits on its way into fp16
_NOISE_LEVEL = 0.75


def require_agreement(model: TrainingModel, batches: Batches, photo: Photo) -> None:
    """Raise `Fp16OverflowError` if the fp16 gradient for `photo` is too far from the fp32 one."""
    context = model.context
    draw = draw_to_compare(photo)
    try:
        gap = gap_to_fp32(model, lambda: replace(batches, context=model.context)([draw]))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        gap = 0.0
        context.notify(
            "There is no room to compare fp16's gradient with fp32's, so only overflows are watched for.",
            code="precision_not_compared",
        )
    context.release_memory()
    gap = torch.tensor(context.processes.gather([gap])).max().item()
    if gap <= MAX_GRADIENT_ERROR:
        return
    if gap < torch.inf:
        raise Fp16OverflowError(f"The gradient in fp16 is {gap:.0%} off fp32's", code="imprecise")
    raise Fp16OverflowError


def draw_to_compare(photo: Photo) -> Draw:
    """Return the example on which two ways of computing are compared."""
    return Draw(photo, photo.caption, flipped=False, weight=1.0, seed=seed_for("agreement"), level=_NOISE_LEVEL)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference between two gradients, over the norm of the `expected` one."""
    with meter.uncounted():
        return float(vector_norm(found - expected) / vector_norm(expected).clamp(min=torch.finfo().tiny))


def gap_to_fp32(model: TrainingModel, batch: Callable[[], Batch]) -> float:
    """Return the relative error of the fp16 gradient, or infinity if fp16 gives no usable one."""
    found = usable_gradient(model, batch)
    if found is None:
        return torch.inf
    with in_fp32(model):
        return relative_error(found, gradient(model, batch()))


def gradient(model: TrainingModel, batch: Batch, loss_scale: float = 1.0) -> Tensor:
    """Return a batch's gradient as one vector on the host. The weights' own `grad` is left alone."""
    try:
        parts = torch.autograd.grad(model(batch) * loss_scale, list(model.trainable.values()), materialize_grads=True)
    finally:
        model.adapters.switch_off()
    with meter.uncounted():
        return meter.on_host(torch.cat([part.cpu().flatten() for part in parts]) / loss_scale)


@contextmanager
def in_fp32(model: TrainingModel) -> Iterator[None]:
    """Run the model in fp32 inside a `with` block.

    The weights stay in their stored form, and every block is checkpointed to make room.
    """
    context = model.context
    blocks = context.family.blocks(model.denoiser)
    with ExitStack() as undo:

        def change(owner: Any, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        change(model, "context", replace(context, setup=context.setup.in_mode("fp32")))
        change(model, "weight_dtype", torch.float32)
        change(model.adapters, "dtype", torch.float32)
        for parent in list(model.denoiser.modules()):
            for name, layer in list(parent.named_children()):
                if isinstance(layer, StoredLinear):
                    change(layer, "dtype", torch.float32)
                elif isinstance(layer, nn.Linear):
                    change(parent, name, NarrowLinear(layer, torch.float32, layer.weight.dtype))
                if hasattr(layer, "in_fp16"):
                    change(layer, "in_fp16", False)
        for name, weight in model.denoiser.named_parameters():
            if weight.dtype == torch.float16 and not name.endswith(".stored"):
                change(weight, "data", weight.data.float())
        for block in blocks[round(context.setup.gradient_checkpointing * len(blocks)) :]:
            change(block, "forward", functools.partial(recomputed, block.forward))
        yield


def usable_gradient(model: TrainingModel, batch: Callable[[], Batch]) -> Tensor | None:
    """Return the gradient, in plain fp16 at the highest loss scale that does not overflow. None if there is none."""
    if model.context.setup.mode != "fp16":
        return gradient(model, batch())
    plain = [layer.weight for layer in model.denoiser.modules() if type(layer) is nn.Linear]
    if plain and torch.stack([vector_norm(weight, torch.inf) for weight in plain]).min() < _MIN_WEIGHT:
        return None
    loss_scale = _FIRST_LOSS_SCALE
    while loss_scale >= MIN_LOSS_SCALE:
        found = gradient(model, batch(), loss_scale)
        with meter.uncounted():
            if found.isfinite().all():
                return found
        loss_scale /= 8
    return None
