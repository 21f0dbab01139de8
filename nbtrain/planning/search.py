"""Choose the fastest setup that fits. A pure function of the job, the hardware and the profile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from nbtrain.core.errors import UserError
from nbtrain.core.files import GIB
from nbtrain.data.text_load import TextLoad
from nbtrain.events import Stage
from nbtrain.models.base import Base
from nbtrain.planning.estimate import Estimate
from nbtrain.planning.hardware import PAGING, PLAIN_FP16, Hardware
from nbtrain.planning.profile import Profile
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job

CUDA_CONTEXT_GIB = 0.5
FRAGMENTATION = 1.06
Value = TypeVar("Value")


def emulates(hardware: Hardware, precision: str) -> bool:
    # torch calls bf16 supported on a T4, but only emulates it there.
    return precision == "bf16" and hardware.device == "cuda" and hardware.capability < 8


def usual_precision(hardware: Hardware) -> str:
    if hardware.device != "cuda":
        return "fp32"
    return "fp16" if emulates(hardware, "bf16") else "bf16"


def can_compile(hardware: Hardware) -> bool:
    # Below capability 8, Triton uses no tensor cores.
    return "torch.compile" not in hardware.broken and (hardware.device == "cpu" or hardware.capability >= 8)


def after_overflow(setup: Setup) -> tuple[str, str]:
    """What counts as broken from now on, and what is done about it."""
    if setup.mixed_fp16:
        return "fp16", "it computes in fp32 from its stored weights"
    return PLAIN_FP16, "it keeps its sums in fp32, and multiplies in fp16"


def starting_setup(job: Job, base: Base, hardware: Hardware) -> Setup:
    """Everything that does not depend on how much memory there is."""
    precision = usual_precision(hardware) if job.precision == "auto" else job.precision
    if precision == "fp16" and "fp16" in hardware.broken:
        precision = "fp32"
    is_fragile = base.spec.denoiser_overflows_in_fp16
    mixed = precision == "fp16" and is_fragile and (base.spec.needs_mixed_fp16 or PLAIN_FP16 in hardware.broken)
    has_xformers = job.attention == "xformers" and "xformers" not in hardware.broken
    if job.quantize != "none" and "bitsandbytes" in hardware.broken:
        raise UserError('quantize needs bitsandbytes, which does not work here. Install it, or set quantize = "none".')
    processes = 1 if job.processes == "auto" else job.processes
    if processes > hardware.count:
        raise UserError(f"processes is {processes}, but this machine has {hardware.count} {hardware.name}. Lower it.")
    limit = None if job.memory_limit == "auto" else job.memory_limit
    if limit is None and hardware.spills_to_ram:
        limit = hardware.free_gib - CUDA_CONTEXT_GIB
    eight_bit = "bitsandbytes" not in hardware.broken
    optimizer = job.first_optimizer
    if optimizer == "paged_adamw8bit" and PAGING in hardware.broken:
        optimizer = "adamw8bit"
    images = job.images_per_step
    whole_batch = 1 if optimizer == "adafactor" else math.ceil(job.images_per_batch / min(processes, images))
    return Setup(
        resolution=job.resolution or base.resolution,
        device=hardware.device,
        processes=min(processes, images),
        precision=precision,
        mixed_fp16=mixed,
        vae_precision="fp32" if precision == "fp16" and base.spec.vae_overflows_in_fp16 else precision,
        text_precision="fp32" if precision == "fp16" and base.spec.text_overflows_in_fp16 else precision,
        quantize=job.quantize,
        attention="xformers" if has_xformers and not mixed else "sdpa",
        sliced_attention=hardware.device == "mps" or emulates(hardware, precision),
        compile=job.compile and can_compile(hardware) and not mixed,
        memory_limit=limit,
        optimizer=optimizer if eight_bit or "8bit" not in optimizer else "adamw",
        micro_batch=whole_batch if job.micro_batch == "auto" else job.micro_batch,
        gradient_checkpointing=0.0 if job.gradient_checkpointing == "auto" else float(job.gradient_checkpointing),
        offload_optimizer=job.offload_optimizer is True,
        offload_ema=job.ema and job.offload_ema is True,
        shard_optimizer=job.shard_optimizer is True and min(processes, images) > 1,
        sample_batch=(1 if hardware.device == "cpu" else 4) if base.is_full_size else 8,
    )


@dataclass
class SetupSearch:
    job: Job
    base: Base
    hardware: Hardware
    profile: Profile
    mixed_shapes: bool = False
    texts: TextLoad = field(default_factory=TextLoad)
    ceilings: Mapping[Stage, float] = field(default_factory=dict)
    """Lower budgets, in bytes, for stages that have already run out of memory."""

    def __post_init__(self) -> None:
        self.first = starting_setup(self.job, self.base, self.hardware)
        self.estimate = Estimate(self.job, self.base, self.profile, self.first, self.mixed_shapes, self.texts)
        limit, free = self.first.memory_limit or math.inf, self.hardware.free_gib
        on_card = self.hardware.device == "cuda"
        self.budget = GIB * (
            min(limit, free - CUDA_CONTEXT_GIB) / FRAGMENTATION if on_card else min(limit / 1.02, free)
        )

    def best(self) -> Setup:
        """If nothing fits, the setup that comes nearest."""
        estimate, side = self.estimate, self.first.resolution
        tiles = [0, *(side // part // 8 * 8 for part in (2, 4) if side // part >= 32)]
        tiles = {"auto": tiles, True: tiles[1:] or [0], False: [0]}[self.job.vae_tiling]
        start = replace(self.first, encode_tile=tiles[-1], decode_tile=tiles[-1], preview_tile=tiles[-1])
        from_disk = self.base.spec.has_large_text_encoder and not self._text_fits(start)
        setup = self._for_training(replace(start, text_from_disk=from_disk))
        batches = [size for size in (8, 4, 2, 1) if size <= setup.sample_batch]
        sampling = [replace(setup, sample_batch=size, decode_tile=tile) for tile in tiles for size in batches]
        setup = self._first_fit(Stage.CLASS_IMAGES, estimate.sampling, sampling)
        setup = self._first_fit(
            Stage.ENCODING_PHOTOS, estimate.encoding, [replace(setup, encode_tile=tile) for tile in tiles]
        )
        return self._first_fit(Stage.PREVIEWS, estimate.previews, [replace(setup, preview_tile=tile) for tile in tiles])

    def room(self, stage: Stage) -> float:
        return min(self.budget, self.ceilings.get(stage, math.inf))

    def _text_fits(self, setup: Setup) -> bool:
        # Without a card, the encoder shares the RAM with the allocator's slack.
        slack = 1 if setup.device == "cuda" else 1.5
        return self.estimate.text_encoding(setup) * slack <= self.room(Stage.ENCODING_TEXT)

    def _first_fit(self, stage: Stage, peak: Callable[[Setup], float], options: Sequence[Setup]) -> Setup:
        fitting = (one for one in options if peak(one) <= self.room(stage) and self._fits_ram(one))
        return next(fitting, None) or min(options, key=peak)

    def _fits_ram(self, setup: Setup) -> bool:
        return self.estimate.ram(setup) <= self.hardware.ram_gib * GIB

    def _for_training(self, start: Setup) -> Setup:
        estimate, room = self.estimate, self.room(Stage.TRAINING)
        shares = estimate.shares if self.job.gradient_checkpointing == "auto" else [start.gradient_checkpointing]
        fitting, leanest = [], []
        for option in self._options(start):
            leanest.append(replace(option, gradient_checkpointing=shares[-1]))
            if estimate.step(leanest[-1]) > room or (
                self.job.preview_every and estimate.previews(option) > self.budget
            ):
                continue
            # The fewest blocks that are enough.
            for share in shares:
                setup = replace(option, gradient_checkpointing=share)
                if estimate.step(setup) <= room and (setup.device == "cuda" or self._fits_ram(setup)):
                    if self._fits_ram(setup):
                        fitting.append(setup)
                    break
        if fitting:
            return min(fitting, key=self._cost)
        return min(leanest, key=lambda setup: (not self._fits_ram(setup), estimate.step(setup), self._cost(setup)))

    def _options(self, start: Setup) -> Iterator[Setup]:
        job, hardware = self.job, self.hardware

        def levers(setting: object, pinned: Value, *others: Value) -> list[Value]:
            return list(dict.fromkeys([pinned, *others] if setting == "auto" else [pinned]))

        smaller = sorted(
            {math.ceil(start.micro_batch / passes) for passes in (2, 3, 4, 6, 8, 16, 32, start.micro_batch)},
            reverse=True,
        )
        # Paging needs unified memory, which Windows lacks and which a memory limit cannot see.
        pages = hardware.device == "cuda" and start.memory_limit is None and PAGING not in hardware.broken
        eight_bit = ["adamw8bit", "paged_adamw8bit"] if pages else ["adamw8bit"]
        thrifty = [] if "bitsandbytes" in hardware.broken or start.optimizer == "muon" else eight_bit
        offloads = hardware.device == "cuda" or start.memory_limit is not None
        for micro_batch, optimizer, offload, offload_ema, shard in itertools.product(
            levers(job.micro_batch, start.micro_batch, *smaller),
            levers(job.optimizer, start.optimizer, *thrifty),
            levers(
                job.offload_optimizer,
                start.offload_optimizer,
                offloads and start.optimizer not in ("prodigy", "adafactor"),
            ),
            levers(job.offload_ema, start.offload_ema, offloads and job.ema),
            levers(
                job.shard_optimizer,
                start.shard_optimizer,
                start.processes > 1 and not job.training_method.has_small_state,
            ),
        ):
            if not (offload and optimizer.startswith("paged") and job.optimizer == "auto"):
                yield replace(
                    start,
                    micro_batch=micro_batch,
                    optimizer=optimizer,
                    offload_optimizer=offload,
                    offload_ema=offload_ema,
                    shard_optimizer=shard,
                )

    def _cost(self, setup: Setup) -> float:
        paged = setup.optimizer.startswith("paged")
        state = self.estimate.optimizer_state(setup)
        # Pages move slowly and unpredictably, so even a small overflow is charged as a quarter of the state.
        overflow = max(state / 4, self.estimate.step(setup) + state - self.room(Stage.TRAINING)) if paged else 0.0
        seconds = self.estimate.step_seconds(setup, self.hardware, overflow)
        # 8-bit state changes an adapter's result a little for a small saving, so it is the last thing tried.
        return seconds * (1.5 if self.first.optimizer == "adamw" != setup.optimizer else 1)
