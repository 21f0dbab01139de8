"""Choose the fastest setup that fits. A pure function of the job, the hardware and the profile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbtrain.core.errors import UserError
from nbtrain.core.families.small_files import NF4
from nbtrain.core.files import GIB
from nbtrain.data.text_load import TextLoad
from nbtrain.events import Stage
from nbtrain.models.base import Base
from nbtrain.planning.estimate import Estimate
from nbtrain.planning.hardware import PAGING, PLAIN_FP16, Hardware
from nbtrain.planning.profile import Profile
from nbtrain.planning.setup import Setup
from nbtrain.planning.times import PictureCounts
from nbtrain.settings.job import Job

CUDA_CONTEXT_GIB = 0.5
FRAGMENTATION = 1.06


def emulates(hardware: Hardware, precision: str) -> bool:
    """Return whether the hardware only emulates `precision`, which is slow."""
    # torch calls bf16 supported on a T4, but only emulates it there.
    return precision == "bf16" and hardware.device == "cuda" and hardware.capability < 8


def usual_precision(hardware: Hardware) -> str:
    """Return the precision for `auto`: bf16 where a card supports it, fp16 on older cards, and fp32 elsewhere."""
    if hardware.device != "cuda":
        return "fp32"
    return "fp16" if emulates(hardware, "bf16") else "bf16"


def can_compile(hardware: Hardware) -> bool:
    """Return whether `torch.compile` works on this hardware and is worth using."""
    # Below capability 8, Triton uses no tensor cores.
    return "torch.compile" not in hardware.broken and (hardware.device == "cpu" or hardware.capability >= 8)


def after_overflow(setup: Setup) -> tuple[str, str]:
    """Return the entry to add to `Hardware.broken` after an overflow in fp16, and the remedy in words."""
    if setup.mixed_fp16:
        return "fp16", "it computes in fp32 from its stored weights"
    return PLAIN_FP16, "it keeps its sums in fp32, and multiplies in fp16"


def quantize_choices(job: Job, base: Base, hardware: Hardware) -> list[str]:
    """Return the values that `quantize` may take, with the one that changes the model least first."""
    if job.quantize != "auto":
        return [job.quantize]
    if not job.training_method.has_frozen_base or base.is_widened:
        return ["none"]
    denoiser = base.spec.denoiser
    packing = base.with_files_for("stored").packing_of(denoiser)
    has_nf4 = "bitsandbytes" not in hardware.broken
    if not packing.is_quantised or (packing.name == "fp8" and hardware.device == "mps"):  # an Apple GPU has no fp8
        choices = ["none"]
    elif packing.name == NF4.name and denoiser in base.small_files:
        choices = ["none"]  # a preset's 4 bits are only for a card that needs them
    elif packing.name == NF4.name and has_nf4:
        return ["nf4"]
    else:
        choices = ["stored"]
    if has_nf4 and packing.bits >= NF4.bits:
        choices.append("nf4")
    return choices


def starting_setup(job: Job, base: Base, hardware: Hardware, quantize: str | None = None) -> Setup:
    """Return the setup that the search starts from: every choice that does not depend on the amount of memory.

    `quantize` is one of `quantize_choices`, by default the first.
    """
    spec = base.spec
    broken = hardware.broken
    quantize = quantize or quantize_choices(job, base, hardware)[0]
    if quantize == "nf4" and "bitsandbytes" in broken:
        raise UserError(
            "NF4 needs bitsandbytes, which does not work here. Install it, or leave quantize out.",
            code="needs_bitsandbytes",
        )
    processes = 1 if job.processes == "auto" else job.processes
    if processes > hardware.count:
        raise UserError(
            f"processes is {processes}, but this machine has {hardware.count} {hardware.name}. Lower it.",
            code="too_many_processes",
        )
    processes = min(processes, job.images_per_step)

    precision = usual_precision(hardware)
    if job.precision != "auto":
        precision = job.precision
    if precision == "fp16" and "fp16" in broken:
        precision = "fp32"
    mixed = False
    vae_precision = text_precision = precision
    if precision == "fp16":
        mixed = spec.denoiser_overflows_in_fp16 and (spec.needs_mixed_fp16 or PLAIN_FP16 in broken)
        if spec.vae_overflows_in_fp16:
            vae_precision = "fp32"
        if spec.text_overflows_in_fp16:
            text_precision = "fp32"

    attention = "sdpa"
    if job.attention == "xformers" and "xformers" not in broken and not mixed:
        attention = "xformers"

    memory_limit = None
    if job.memory_limit != "auto":
        memory_limit = job.memory_limit
    elif hardware.spills_to_ram:
        memory_limit = hardware.free_gib - CUDA_CONTEXT_GIB

    optimizer = job.first_optimizer
    if "8bit" in optimizer and "bitsandbytes" in broken:
        optimizer = "adamw"
    elif optimizer == "paged_adamw8bit" and PAGING in broken:
        optimizer = "adamw8bit"

    if job.micro_batch != "auto":
        micro_batch = job.micro_batch
    elif optimizer == "adafactor" and not job.training_method.has_frozen_base:
        micro_batch = 1
    else:
        micro_batch = math.ceil(job.images_per_batch / processes)

    checkpointing = 0.0
    if job.gradient_checkpointing != "auto":
        checkpointing = float(job.gradient_checkpointing)

    if not base.is_full_size:
        sample_batch = 8
    elif hardware.device == "cpu":
        sample_batch = 1
    else:
        sample_batch = 4

    return Setup(
        resolution=job.resolution or base.resolution,
        device=hardware.device,
        processes=processes,
        precision=precision,
        mixed_fp16=mixed,
        vae_precision=vae_precision,
        text_precision=text_precision,
        quantize=quantize,
        attention=attention,
        sliced_attention=hardware.device == "mps" or emulates(hardware, precision),
        compile=job.compile and can_compile(hardware) and not mixed,
        memory_limit=memory_limit,
        optimizer=optimizer,
        trains_adapter=job.training_method.has_frozen_base,
        micro_batch=micro_batch,
        gradient_checkpointing=checkpointing,
        offload_optimizer=job.offload_optimizer is True,
        offload_ema=job.ema and job.offload_ema is True,
        shard_optimizer=job.shard_optimizer is True and processes > 1,
        sample_batch=sample_batch,
    )


@dataclass
class SetupSearch:
    """Searches the values that a job's `auto` settings can take for the fastest setup that fits the hardware."""

    job: Job
    base: Base
    hardware: Hardware
    profile: Profile
    mixed_shapes: bool = False
    texts: TextLoad = field(default_factory=TextLoad)
    ceilings: Mapping[Stage, float] = field(default_factory=dict)
    """Lower budgets, in bytes, for stages that have already run out of memory."""
    quantize: str | None = None
    """Which of `quantize_choices` is searched. By default, the first."""
    pictures: PictureCounts = field(default_factory=PictureCounts)

    def __post_init__(self) -> None:
        self.first = starting_setup(self.job, self.base, self.hardware, self.quantize)
        base = self.base.with_files_for(self.first.quantize)
        self.estimate = Estimate(self.job, base, self.profile, self.first, self.mixed_shapes, self.texts)
        limit = self.first.memory_limit or math.inf
        free = self.hardware.free_gib
        if self.hardware.device == "cuda":
            self.budget = GIB * (min(limit, free - CUDA_CONTEXT_GIB) / FRAGMENTATION)
        else:
            self.budget = GIB * min(limit / 1.02, free)

    def best(self) -> Setup:
        """Return the fastest setup that fits or, if none does, the one that comes nearest."""
        tiles = self._tiles()
        # Choose the training settings with the smallest tiles, and then the largest tiles that each other stage allows.
        setup = replace(self.first, encode_tile=tiles[-1], decode_tile=tiles[-1], preview_tile=tiles[-1])
        if self.base.spec.has_large_text_encoder and not self._text_fits(setup):
            setup = replace(setup, text_from_disk=True)
        setup = self._for_training(setup)

        batches = [size for size in (8, 4, 2, 1) if size <= setup.sample_batch]
        options = [
            replace(setup, decode_tile=tile, sample_batch=size) for tile, size in itertools.product(tiles, batches)
        ]
        setup = self._first_fit(Stage.CLASS_IMAGES, self.estimate.sampling, options)
        options = [replace(setup, encode_tile=tile) for tile in tiles]
        setup = self._first_fit(Stage.ENCODING_PHOTOS, self.estimate.encoding, options)
        options = [replace(setup, preview_tile=tile) for tile in tiles]
        return self._first_fit(Stage.PREVIEWS, self.estimate.previews, options)

    def room(self, stage: Stage) -> float:
        """Return the bytes that tensors may take in `stage`."""
        return min(self.budget, self.ceilings.get(stage, math.inf))

    def _tiles(self) -> list[int]:
        """Return the sides of VAE tiles to try, largest first. 0 is the whole picture."""
        side = self.first.resolution
        tiles = [side // part // 8 * 8 for part in (2, 4) if side // part >= 32]
        if self.job.vae_tiling == "auto":
            return [0, *tiles]
        if self.job.vae_tiling and tiles:
            return tiles
        return [0]

    def _text_fits(self, setup: Setup) -> bool:
        # Without a card, the encoder shares the RAM with the allocator's slack.
        slack = 1 if setup.device == "cuda" else 1.5
        return self.estimate.text_encoding(setup) * slack <= self.room(Stage.ENCODING_TEXT)

    def _first_fit(self, stage: Stage, peak: Callable[[Setup], float], options: Sequence[Setup]) -> Setup:
        """Return the first of the `options` whose `peak` fits in `stage`, or else the one with the lowest."""
        for option in options:
            if peak(option) <= self.room(stage) and self._fits_ram(option):
                return option
        return min(options, key=peak)

    def _fits_ram(self, setup: Setup) -> bool:
        return self.estimate.ram(setup) <= self.hardware.ram_gib * GIB

    def _for_training(self, start: Setup) -> Setup:
        """Return the fastest option whose training step fits, with as little gradient checkpointing as it needs."""
        estimate = self.estimate
        room = self.room(Stage.TRAINING)
        shares = [start.gradient_checkpointing]
        if self.job.gradient_checkpointing == "auto":
            shares = estimate.shares
        fitting = []
        leanest = []
        for option in self._options(start):
            lean = replace(option, gradient_checkpointing=shares[-1])
            leanest.append(lean)
            if estimate.step(lean) > room:
                continue
            if self.job.preview_every and estimate.previews(option) > self.budget:
                continue
            for share in shares:
                setup = replace(option, gradient_checkpointing=share)
                if estimate.step(setup) > room:
                    continue
                if self._fits_ram(setup):
                    fitting.append(setup)
                    break
                if setup.device == "cuda":
                    break  # on a card, more checkpointing saves no RAM
        if fitting:
            return min(fitting, key=self._cost)
        return min(leanest, key=lambda setup: (not self._fits_ram(setup), estimate.step(setup), self._cost(setup)))

    def _options(self, start: Setup) -> Iterator[Setup]:
        """Yield every combination of the memory savings that the job leaves on `auto`, beginning with `start`."""
        job = self.job
        broken = self.hardware.broken
        on_card = self.hardware.device == "cuda"

        micro_batches = [start.micro_batch]
        if job.micro_batch == "auto":
            sizes = {math.ceil(start.micro_batch / passes) for passes in (1, 2, 3, 4, 6, 8, 16, 32)}
            micro_batches = sorted(sizes | {1}, reverse=True)

        optimizers = [start.optimizer]
        if job.optimizer == "auto" and "bitsandbytes" not in broken and start.optimizer != "muon":
            if start.optimizer != "adamw8bit":
                optimizers.append("adamw8bit")
            # Paging needs unified memory, which Windows lacks and which a memory limit cannot see.
            if on_card and start.memory_limit is None and PAGING not in broken:
                optimizers.append("paged_adamw8bit")

        can_offload = on_card or start.memory_limit is not None
        offloads = [start.offload_optimizer]
        if job.offload_optimizer == "auto" and can_offload and start.optimizer not in ("prodigy", "adafactor"):
            offloads.append(True)
        ema_offloads = [start.offload_ema]
        if job.offload_ema == "auto" and can_offload and job.ema:
            ema_offloads.append(True)
        shards = [start.shard_optimizer]
        if job.shard_optimizer == "auto" and start.processes > 1 and not job.training_method.has_small_state:
            shards.append(True)

        for micro_batch, optimizer, offload, offload_ema, shard in itertools.product(
            micro_batches, optimizers, offloads, ema_offloads, shards
        ):
            if offload and optimizer.startswith("paged") and job.optimizer == "auto":
                continue  # offloaded state has nothing to page
            yield replace(
                start,
                micro_batch=micro_batch,
                optimizer=optimizer,
                offload_optimizer=offload,
                offload_ema=offload_ema,
                shard_optimizer=shard,
            )

    def _cost(self, setup: Setup) -> float:
        """Return the figure by which setups are ranked: the seconds of a step, with penalties."""
        overflow = 0.0
        if setup.optimizer.startswith("paged"):
            # Pages move slowly and unpredictably, so even a small overflow is charged as a quarter of the state.
            state = self.estimate.optimizer_state(setup)
            overflow = max(state / 4, self.estimate.step(setup) + state - self.room(Stage.TRAINING))
        seconds = self.estimate.step_seconds(setup, self.hardware, overflow)
        # 8-bit state changes an adapter's result a little for a small saving, so it is the last thing tried.
        if self.first.optimizer == "adamw" and setup.optimizer != "adamw":
            seconds *= 1.5
        return seconds
