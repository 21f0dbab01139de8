"""Decide whether an int8 base multiplies in int8: only if that is faster here, and its gradient is near enough."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from torch import Tensor

from nbtrain import events
from nbtrain.data.photos import Photo
from nbtrain.events import Stage
from nbtrain.worker import int8
from nbtrain.worker.families.storage import PackedLinear
from nbtrain.worker.training.agreement import MAX_GRADIENT_ERROR, draw_to_compare, relative_error, usable_gradient
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.model import TrainingModel

_TIMED_PASSES = 2  # the first also chooses kernels
_LEAST_SPEEDUP = 1.05  # less may be noise, and is not worth the rounding


@dataclass(frozen=True)
class _Pass:
    gradient: Tensor | None
    seconds: float


def settle_int8(model: TrainingModel, batches: Batches, photo: Photo, chosen: bool | None) -> bool:
    """Switch the model's int8 products on or off, and return which. `chosen` is what its run has done so far."""
    context = model.context
    wanted = context.job.int8_products
    layers = [layer for layer in model.denoiser.modules() if isinstance(layer, PackedLinear) and layer.fits_int8]
    if wanted is False or (wanted == "auto" and context.device.type != "cuda"):
        return False
    if not layers or not int8.works_on(context.device):
        if wanted is True:
            context.notify("int8_products needs a base that is stored in int8, and a device for it.", "int8_unused")
        return False

    if chosen is None or (wanted is True and not chosen):
        context.emit(events.Progress(Stage.TRYING_INT8))
        is_better, reason = _compare(model, batches, photo, layers)
        chosen = all(context.processes.gather([is_better]))
        if chosen:
            context.notify(f"The frozen base multiplies in int8: {reason}.", "int8_taken")
        else:
            context.notify(f"The frozen base does not multiply in int8: {reason}.", "int8_declined")
    _switch(layers, chosen)
    return chosen


def _compare(model: TrainingModel, batches: Batches, photo: Photo, layers: list[PackedLinear]) -> tuple[bool, str]:
    """Run one photo's pass both ways, and return whether to take int8, with the reason in words."""
    usual = _timed_pass(model, batches, photo)
    _switch(layers, True)
    try:
        in_int8 = _timed_pass(model, batches, photo)
    except RuntimeError:  # there is no room for it, or cuBLAS has no kernel for one of the shapes
        return False, "that failed on this device"
    finally:
        _switch(layers, False)
    if usual.gradient is None or in_int8.gradient is None:
        return False, "its gradient overflowed"

    error = relative_error(in_int8.gradient, usual.gradient)
    speedup = usual.seconds / in_int8.seconds
    is_fast_enough = speedup >= _LEAST_SPEEDUP or model.context.job.int8_products is True
    reason = f"it runs at {speedup:.2f} times the speed, and its gradient is {error:.1%} off"
    return is_fast_enough and error <= MAX_GRADIENT_ERROR, f"{reason}, where {MAX_GRADIENT_ERROR:.0%} is allowed"


def _timed_pass(model: TrainingModel, batches: Batches, photo: Photo) -> _Pass:
    seconds = math.inf
    for _ in range(_TIMED_PASSES):
        began = time.perf_counter()
        gradient = usable_gradient(model, lambda: batches([draw_to_compare(photo)]))
        seconds = min(seconds, time.perf_counter() - began)
    return _Pass(gradient, seconds)


def _switch(layers: list[PackedLinear], is_on: bool) -> None:
    for layer in layers:
        layer.in_int8 = is_on
