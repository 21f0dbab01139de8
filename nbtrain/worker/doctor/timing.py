"""Measure a job's step on random weights: its peak beside the predicted one, and its time beside plain peft's."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from nbtrain.core.errors import summary
from nbtrain.events import Diagnosis, Progress, Stage
from nbtrain.tasks import Channel, Stopped, TimeStep
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.devices import wait_for
from nbtrain.worker.patches.upsampling import FOLDED_UPSAMPLERS
from nbtrain.worker.profiling import dummy_inputs
from nbtrain.worker.profiling.plain_peft import PlainPeft, with_peft_adapters
from nbtrain.worker.profiling.trace import FakeJob
from nbtrain.worker.training.batches import Batch
from nbtrain.worker.training.model import TrainingModel
from nbtrain.worker.training.trainer import Trainer

Assemble = Callable[[int], Batch]
_MAX_PEAK_RATIO = 1.1  # of the measured peak to the predicted one
_TIMING_NOISE = 1.03


def time_step(request: TimeStep, channel: Channel) -> None:
    """Answer a `TimeStep` request with diagnoses of the step's peak memory and its time."""
    channel.emit(Progress(Stage.TIMING))
    context = Context.of(request, channel)
    text_shapes = FakeJob(request.job, request.base, request.setup).text_shapes
    assemble = functools.partial(dummy_inputs.batch, context, text_shapes=text_shapes)
    what = (
        f"{request.base.family} LoRA, {sum(dummy_inputs.pass_sizes(context))} pictures at {request.setup.resolution} px"
    )
    with context.within_limits():
        peak, folded = _measure_ours(context, assemble)
        is_close = peak <= _MAX_PEAK_RATIO * request.predicted_gib
        detail = f"{what}: predicted {request.predicted_gib:.2f} GiB, measured {peak:.2f}"
        channel.emit(_diagnosis("peak memory", detail, is_ok=is_close))
        _, unfolded = _measure_ours(replace(context, disabled_patches=frozenset([FOLDED_UPSAMPLERS.name])), assemble)
        detail = f"{folded:.3g} s a step with the upsamplers folded, {unfolded:.3g} s unfolded"
        # A CPU's timings are too uneven to draw a conclusion from.
        is_slower = folded > _TIMING_NOISE * unfolded and context.device.type != "cpu"
        channel.emit(_diagnosis("step time", detail, is_ok=not is_slower))
    try:
        plain = _measure_peft(context, assemble)
    except Stopped:
        raise
    except Exception as error:  # peft may be broken, or need more memory than there is
        channel.emit(Diagnosis("plain peft", "skipped", f"It did not run: {summary(error)}"))
    else:
        channel.emit(Diagnosis("plain peft", "ok", f"{plain:.3g} s a step, {plain / folded:.2f} times nbtrain's"))


def _diagnosis(name: str, detail: str, is_ok: bool) -> Diagnosis:
    if is_ok:
        return Diagnosis(name, "ok", detail)
    return Diagnosis(name, "warning", f"{detail}. Please report this.")


def _measure_ours(context: Context, assemble: Assemble) -> tuple[float, float]:
    """Return the peak GiB and the seconds of nbtrain's step."""
    context.release_memory()
    model = TrainingModel(context, functools.partial(_random_part, context))

    def step() -> None:
        loss = trainer.accumulate(dummy_inputs.pass_sizes(context), assemble)
        norm = trainer.clip()
        trainer.scaler.update()
        if torch.stack([loss, norm]).isfinite().all():
            trainer.update()
        trainer.drop_gradients()

    # Only CUDA keeps count itself. Counting is slow, so it is over before the clock starts.
    with nullcontext() if context.device.type == "cuda" else meter.Meter():
        trainer = Trainer(meter.counted(model))
        meter.peak_gib(context.device)
        step()
        peak = meter.peak_gib(context.device)
    assert peak
    return peak, _seconds(context, step)


def _measure_peft(context: Context, assemble: Assemble) -> float:
    context.release_memory()
    unet = _random_part(context, context.family.base.spec.denoiser, context.dtype)
    if context.setup.gradient_checkpointing:
        unet.enable_gradient_checkpointing()
    plain = PlainPeft(context, with_peft_adapters(unet, context.job.rank))
    step = functools.partial(plain.step, dummy_inputs.pass_sizes(context), assemble)
    step()
    return _seconds(context, step)


def _seconds(context: Context, step: Callable[[], None]) -> float:
    times = []
    repeats = 3 if context.device.type == "cpu" else 9
    for _ in range(repeats):
        if context.channel.stop_requested():
            raise Stopped
        wait_for(context.device)
        began = time.perf_counter()
        step()
        wait_for(context.device)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _random_part(context: Context, part: str, dtype: torch.dtype) -> Any:
    """Build a part with random weights directly on the device, so that it needs neither a file nor host RAM."""
    module = context.family.empty(part, dtype).to_empty(device=context.device)
    for name, weight in module.named_parameters():
        if weight.ndim > 1:
            bound = weight[0].numel() ** -0.5
            weight.uniform_(-bound, bound)
        elif name.endswith("weight"):  # a norm's gain
            weight.fill_(1)
        else:
            weight.fill_(0)
    return module
