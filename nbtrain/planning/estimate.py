"""What a job needs under a given setup: device memory in each stage, host RAM, disk and time. Imports no torch."""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbtrain.core.files import GIB
from nbtrain.data.text_load import TextLoad
from nbtrain.events import Stage
from nbtrain.loras.shapes import part_of, shapes_for
from nbtrain.mirroring.transfer import LARGE_COPY
from nbtrain.models.base import Base
from nbtrain.planning.disks import Need
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.profile import Formula, Profile, evaluate, variant, width
from nbtrain.planning.setup import ATTENTION_SLICE, OFFLOAD_CHUNK, Setup
from nbtrain.settings.job import Job

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "mixed": 4}
_STATE_BYTES = {
    "adamw": 8.0,
    "adamw8bit": 2.04,
    "paged_adamw8bit": 2.04,
    "prodigy": 16.0,
    "muon": 4.0,
    "adafactor": 0.01,
}
_SAFETY_CHECKER_PARAMETERS = 304e6
# Python, torch and the libraries; with CUDA's, and with one tensor or shard on its way through.
_PROCESS_RAM = {"cuda": 3.5 * GIB, "mps": 1.2 * GIB, "cpu": 0.8 * GIB}
_ALLOCATOR_SLACK = 1.3  # what the C allocator keeps beyond the live tensors, on a CPU
_LAUNCH_SECONDS_PER_BLOCK = 0.002
_TEXT_LAUNCH_SECONDS = 0.03
_SLOWDOWN = {"mixed": 1.2, "fp32": 2.2}  # on a card, beside half precision
_INFERENCE_SPEED = 2  # in FLOPs a second, beside training
_UPDATE_FLOPS = 2000  # they take as long as the sixty bytes that Adafactor moves for each weight
_BUS_BYTES_PER_SECOND = 4e9
_SLICE_BYTES = 4 * 4 * ATTENTION_SLICE  # the backward pass has four fp32 tensors of a slice's size


class Estimate:
    """Sizes are in bytes. `mixed_shapes` says that buckets may split a batch into more passes."""

    def __init__(
        self, job: Job, base: Base, profile: Profile, setup: Setup, mixed_shapes: bool, texts: TextLoad
    ) -> None:
        self.texts = texts
        self.job, self.base, self.profile, self.mixed_shapes = job, base, profile, mixed_shapes
        self.method = job.training_method
        self.training = profile[variant(job, setup.mode)]
        self.pixels = math.prod(base.latent_shape(setup.resolution, setup.resolution)[1:])
        source_as = base.spec.source_as if base.reads_source else None
        self.attended = self.pixels * (2 if source_as == "tokens" else 1)
        """The latent pixels that pass through the denoiser."""
        self.width = _BYTES[setup.mode]
        self.images = math.ceil(job.images_per_step / setup.processes)
        self.blocks: int = self.training["checkpointing"][-1]["blocks"]
        self.shares = [row["blocks"] / self.blocks for row in self.training["checkpointing"]]

        parameters = profile["parameters"]
        self.denoiser, self.vae = parameters[base.spec.denoiser], parameters["vae"]
        self.text = sum(parameters[part] for part in base.spec.text_encoders)
        self.checker = _SAFETY_CHECKER_PARAMETERS * (
            base.has_safety_checker and job.safety_checker and base.is_full_size
        )
        self.text_trainable = evaluate(self.training["text"]["trainable"], r=job.rank) * job.train_text_encoder
        self.trainable = evaluate(self.training["trainable"], r=job.rank) + self.text_trainable
        self.rank = float(job.rank)
        if base.adapters or (job.conv_rank and self.method.has_frozen_base):
            self._count_adapters()
        stored = profile["stored"][base.spec.denoiser][f"{width(setup.mode)} {setup.quantize}"]
        adapters = (4 + self.width) * self.trainable if self.method.has_frozen_base else 0
        self.drawing: float = stored["bytes"] + profile["streamlining"] * self.width + adapters
        """The weights that class images and samples are drawn with."""
        # The traces are of an unquantised base. NF4 also expands one layer at a time.
        self.expanding: float = stored["expanding"] * (setup.quantize != "none")
        self.slicing = _SLICE_BYTES if setup.sliced_attention and base.is_full_size else 0
        frozen = stored["bytes"] + (self.training["streamlining"] + self.text * job.train_text_encoder) * self.width
        self.weights = (frozen if self.method.has_frozen_base else 0) + 4 * self.trainable
        self.predictions = 1 + base.takes_negative_prompt + (source_as == "channels")
        """For one picture in one sampling step."""
        self._pass_peak = functools.cache(self._find_pass_peak)
        self.recomputed_flops = functools.cache(self._find_recomputed_flops)
        self.pass_flops = self._at(self.training["flops"], 1)

    def peaks(self, setup: Setup) -> dict[Stage, float]:
        """Tensor memory on the device in each stage that the job has."""
        peaks = {Stage.ENCODING_TEXT: self.text_encoding(setup)}
        if self.job.preserves_prior and self.job.num_class_images:
            peaks[Stage.CLASS_IMAGES] = self.sampling(setup)
        peaks |= {Stage.ENCODING_PHOTOS: self.encoding(setup), Stage.TRAINING: self.step(setup)}
        if self.job.preview_every:
            peaks[Stage.PREVIEWS] = self.previews(setup)
        peaks[Stage.SAVING] = self.resident(setup)
        if self.base.spec.has_large_text_encoder:
            beside_denoiser = self.drawing + self.text_encoding(replace(setup, text_from_disk=True))
            peaks[Stage.SAMPLING] = max(self.sampling(setup), beside_denoiser)
        return peaks

    def text_encoding(self, setup: Setup) -> float:
        form = f"{width(setup.text_precision)} {'disk' if setup.text_from_disk else 'none'}"
        weights = sum(self.profile["stored"][part][form]["bytes"] for part in self.base.spec.text_encoders)
        chunks = self.texts.chunks if self.base.spec.reads_in_chunks else 1  # the others' is that of a whole text
        return float(weights + self.profile["text_work"] * chunks)

    def step(self, setup: Setup) -> float:
        share, gradients = setup.gradient_checkpointing, 4 * self.trainable
        if setup.updates_in_backward:
            return self.resident(setup) + self.slicing + self._pass_peak("in_backward", 1, share)
        first = min(setup.micro_batch, self.images)
        later = min(setup.micro_batch, self.images - (1 if self.mixed_shapes else first))
        moving = [
            self._pass_peak("first", first, share),
            gradients + self.optimizer_state(setup) * OFFLOAD_CHUNK * 1.5 * setup.offload_optimizer,
        ]
        if later:
            moving.append(self._pass_peak("later", later, share) + 4 * self.text_trainable)
        # With several processes, torch keeps a buffer for the gradients that they exchange.
        return self.resident(setup) + self.expanding + self.slicing + max(moving) + gradients * (setup.processes > 1)

    def resident(self, setup: Setup) -> float:
        """What stays on the device between steps. Paged state makes way when room is needed."""
        on_device = 0.0 if setup.offload_optimizer else 0.1 if setup.optimizer.startswith("paged") else 1.0
        return (
            self.weights
            + self.optimizer_state(setup) * on_device
            + 4 * self.trainable * (self.job.ema and not setup.offload_ema)
        )

    def optimizer_state(self, setup: Setup) -> float:
        # bitsandbytes keeps small tensors' state in fp32, and a low-rank adapter is mostly small tensors.
        small = self.method.has_frozen_base and self.job.rank < 16 and "8bit" in setup.optimizer
        return (
            self.trainable
            * (8.0 if small else _STATE_BYTES[setup.optimizer])
            / (setup.processes if setup.shard_optimizer else 1)
        )

    def encoding(self, setup: Setup) -> float:
        return self._vae_peak("encode", setup, setup.encode_tile)

    def sampling(self, setup: Setup) -> float:
        denoising = self._denoising(setup.sample_batch, self.width)
        reading = self._vae_peak("encode", setup, setup.decode_tile) * self.base.reads_source
        return self.drawing + max(reading, denoising, self._finishing(setup, setup.decode_tile))

    def previews(self, setup: Setup) -> float:
        # Autocast keeps much of a full fine-tune's pass in fp32. A LoRA draws with a cast copy of its weights.
        width, cast = (self.width, self.trainable * self.width) if self.method.has_frozen_base else (4, 0)
        return self.resident(setup) + cast + max(self._denoising(1, width), self._finishing(setup, setup.preview_tile))

    def ram(self, setup: Setup) -> float:
        parked = self.vae * _BYTES[setup.vae_precision] + self.checker * self.width
        off_device = setup.offload_optimizer or setup.optimizer.startswith("paged")
        offloaded = self.optimizer_state(setup) * off_device + 4 * self.trainable * (self.job.ema and setup.offload_ema)
        exporting = 0 if self.method.has_frozen_base else self.denoiser * self.width * 1.2
        on_device = 0.0 if setup.device == "cuda" else max(self.peaks(setup).values()) * _ALLOCATOR_SLACK
        return setup.processes * (_PROCESS_RAM[setup.device] + max(parked + offloaded + on_device, exporting))

    def download(self) -> float:
        if self.base.link:
            return self.base.link.size
        return 2 * (self.denoiser + self.vae + self.text + self.checker) * (self.base.hub is not None)

    def checkpoint(self, setup: Setup) -> float:
        return self.trainable * (4 + 4 * self.job.ema) + self.optimizer_state(setup) * (
            setup.processes if setup.shard_optimizer else 1
        )

    def mirrored(self, setup: Setup) -> float:
        """Of a full model, the mirror holds only the weights, in half precision."""
        return self.checkpoint(setup) if self.method.has_small_state else 2 * self.trainable * (1 + self.job.ema)

    def has_large_mirror(self, setup: Setup) -> bool:
        return not self.method.has_small_state and self.mirrored(setup) > LARGE_COPY

    def export(self) -> float:
        return (
            4 * self.trainable
            if self.method.has_frozen_base
            else (self.denoiser + self.vae + self.text + self.checker) * self.width
        )

    def class_images(self, setup: Setup) -> float:
        return self.job.num_class_images * setup.resolution**2 * 1.8 * self.job.preserves_prior

    def text_cache(self, setup: Setup) -> float:
        width = 2 if self.base.spec.has_large_text_encoder else _BYTES[setup.text_precision]
        return self.texts.count * self.texts.chunks * self.base.spec.text_numbers(self.base.configs) * width

    def disk_needs(self, setup: Setup) -> dict[Need, float]:
        job = self.job
        scheduled = job.steps // job.kept_every if job.kept_every else 0
        copies = 1 if self.has_large_mirror(setup) else 2 + scheduled
        return {
            Need.DOWNLOAD: self.download(),
            Need.CLASS_IMAGES: self.class_images(setup),
            Need.TEXT: self.text_cache(setup),
            Need.KEPT_CLASS_IMAGES: self.class_images(setup),
            Need.RUN: self.checkpoint(setup) * (3 + scheduled) + self.export(),
            Need.MIRROR: self.mirrored(setup) * copies + max(self.export(), self.mirrored(setup) * (copies == 1)),
        }

    def disk(self, setup: Setup) -> float:
        return sum(self.disk_needs(setup)[need] for need in (Need.DOWNLOAD, Need.CLASS_IMAGES, Need.TEXT, Need.RUN))

    def step_seconds(self, setup: Setup, hardware: Hardware, overflow: float = 0.0) -> float:
        """A rough mean, good for ranking setups. `overflow` is the paged state that does not fit on the card."""
        job, photos = self.job, self.job.batch_size * self.job.gradient_accumulation
        fewest, share_with_more = divmod(photos / job.prior_every * job.preserves_prior, 1)
        usual, more = (self._passes_seconds(setup, hardware, photos, count) for count in (fewest, fewest + 1))
        moved = 2 * self.optimizer_state(setup) * setup.offload_optimizer + 6 * overflow
        moved += 4 * self.trainable * (2 * setup.offload_ema + setup.shard_optimizer / 4 + 2 * (setup.processes > 1))
        return usual + share_with_more * (more - usual) + moved / _BUS_BYTES_PER_SECOND

    def picture_seconds(self, setup: Setup, hardware: Hardware, guided_share: float = 1.0) -> float:
        denoise = self._at(self.profile["denoise"]["flops"], 1)
        decode = evaluate(self.profile["decode"]["flops"], 1, self.pixels)
        predictions = self.job.sample_steps * (1 + (self.predictions - 1) * guided_share)
        return (predictions * denoise + decode) / self.flop_rate(setup, hardware) / _INFERENCE_SPEED

    def class_image_seconds(self, setup: Setup, hardware: Hardware) -> float:
        count = self.job.num_class_images * self.job.preserves_prior
        return count * self.picture_seconds(setup, hardware, self.job.class_guided_share) / setup.processes

    def text_seconds(self, setup: Setup, hardware: Hardware) -> float:
        """To fill the text cache, one text at a time."""
        tokens = self.texts.chunks * self.base.spec.chunk_tokens(self.base.configs)
        each = 2 * self.text * tokens / self.flop_rate(setup, hardware) + _TEXT_LAUNCH_SECONDS
        return float(self.texts.count * each / setup.processes)

    def recomputed_share(self, setup: Setup) -> float:
        """Of the forward pass, in FLOPs."""
        return self.recomputed_flops(setup.gradient_checkpointing) / self._at(self.profile["denoise"]["flops"], 1)

    @staticmethod
    def flop_rate(setup: Setup, hardware: Hardware) -> float:
        return hardware.tflops * 1e12 / (_SLOWDOWN.get(setup.mode, 1) if setup.device == "cuda" else 1)

    def _passes_seconds(self, setup: Setup, hardware: Hardware, photos: int, class_images: float) -> float:
        images, share = math.ceil((photos + class_images) / setup.processes), setup.gradient_checkpointing
        taught = class_images / setup.processes * self.job.prior_teacher
        flops = images * (self.pass_flops + self.recomputed_flops(share))
        flops += taught * self._at(self.profile["denoise"]["flops"], 1)
        launches = math.ceil(images / setup.micro_batch) * self.blocks * (1 + share / 2) * _LAUNCH_SECONDS_PER_BLOCK
        updates = images * self.trainable * _UPDATE_FLOPS / (hardware.tflops * 1e12) * setup.updates_in_backward
        return flops / self.flop_rate(setup, hardware) + launches + updates

    def _count_adapters(self) -> None:
        """Where layers differ in rank, the formulas get the one rank at which the denoiser trains as many weights."""
        layers, counts = self.base.layers, Counter[str]()
        for name, shape in shapes_for(self.job, self.base).items():
            rows, *inputs = layers[name]
            counts[part_of(name)] += shape.rank * (rows + math.prod(inputs)) + rows * shape.dora
        self.trainable, of_denoiser = counts.total(), counts[self.base.spec.denoiser]
        self.text_trainable = self.trainable - of_denoiser
        self.rank = of_denoiser / evaluate(self.training["trainable"])

    def _find_pass_peak(self, which: str, images: int, share: float) -> float:
        peak = self._between_rows(share, lambda row: max(self._at(formula, images) for formula in row[which]))
        if not self.job.train_text_encoder:
            return peak
        # The encoder's activations outlast the denoiser's, and meet all of its gradients.
        gradients = 4 * (self.trainable - self.text_trainable * (which == "later")) * (which != "in_backward")
        cast = self.text_trainable * self.width * (self.method.has_frozen_base and self.width < 4)
        kept = evaluate(self.training["text"]["kept"], images, self.pixels, self.job.rank, self.texts.chunks)
        return max(peak, gradients) + cast + kept

    def _find_recomputed_flops(self, share: float) -> float:
        return self._between_rows(share, lambda row: self._at(row["recomputed"], 1))

    def _between_rows(self, share: float, measure: Callable[[dict[str, Any]], float]) -> float:
        rows, blocks = self.training["checkpointing"], round(share * self.blocks)
        index = bisect.bisect_left(rows, blocks, key=lambda row: row["blocks"])
        if rows[index]["blocks"] == blocks:
            return measure(rows[index])
        below, above = rows[index - 1], rows[index]
        along: float = (blocks - below["blocks"]) / (above["blocks"] - below["blocks"])
        return measure(below) * (1 - along) + measure(above) * along

    def _denoising(self, pictures: int, bytes_each: int) -> float:
        share = max(bytes_each / 4, self.base.spec.least_activation_share)
        return (
            self._stage_peak("denoise", self.predictions * pictures, self.attended) * share
            + self.expanding
            + self.slicing
        )

    def _finishing(self, setup: Setup, tile: int) -> float:
        return max(self._vae_peak("decode", setup, tile), self.checker * self.width * 1.1)

    def _vae_peak(self, stage: str, setup: Setup, tile: int) -> float:
        pixels = min(self.pixels, (tile / self.base.pixels_per_latent) ** 2 or self.pixels)
        return float(self.vae + self._stage_peak(stage, 1, pixels) / 4) * _BYTES[setup.vae_precision] + self.slicing

    def _stage_peak(self, stage: str, images: int, pixels: float) -> float:
        return max(evaluate(formula, images, pixels) for formula in self.profile[stage]["peaks"])

    def _at(self, formula: Formula, images: int) -> float:
        return evaluate(formula, images, self.attended, self.rank, self.texts.chunks_in_a_pass(self.base))
