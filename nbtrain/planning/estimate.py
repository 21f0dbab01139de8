"""What a job needs under a given setup: device memory in each stage, host RAM, disk and time. Imports no torch."""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbtrain.core.families.small_files import IN_FP32
from nbtrain.core.files import GIB
from nbtrain.data.text_load import TextLoad
from nbtrain.events import Stage
from nbtrain.loras.shapes import part_of, product_count, shapes_for, weight_count
from nbtrain.mirroring.transfer import LARGE_COPY
from nbtrain.models.base import Base
from nbtrain.planning.disks import Need
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.profile import Formula, Profile, evaluate, variant, width
from nbtrain.planning.setup import ATTENTION_SLICE, OFFLOAD_CHUNK, Setup
from nbtrain.runs import retention
from nbtrain.settings.job import Job
from nbtrain.settings.preview_prompts import PreviewPrompt
from nbtrain.settings.preview_spacing import VALIDATION_DRAWS, preview_count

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
_BRANCH_MEMORY = 1.2  # the activations with a LoKr or a LoHa, beside those with a LoRA
_INFERENCE_SPEED = 2  # in FLOPs a second, beside training
_UPDATE_FLOPS = 2000  # they take as long as the sixty bytes that Adafactor moves for each weight
_BUS_BYTES_PER_SECOND = 4e9
_SLICE_BYTES = 4 * 4 * ATTENTION_SLICE  # the backward pass has four fp32 tensors of a slice's size


class Estimate:
    """Predicts a job's memory, disk space and time under any setup that the planner tries. Sizes are in bytes.

    The `setup` given here fixes the resolution, precision, quantisation, attention slicing and number of processes. The
    setups given to the methods may differ from it in the rest. `mixed_shapes` says that buckets may split a batch into
    more passes.
    """

    def __init__(
        self, job: Job, base: Base, profile: Profile, setup: Setup, mixed_shapes: bool, texts: TextLoad
    ) -> None:
        self.job = job
        self.base = base
        self.profile = profile
        self.mixed_shapes = mixed_shapes
        self.texts = texts
        self.method = job.training_method
        self.training = profile[variant(job, setup.mode)]
        self.width = _BYTES[setup.mode]
        """The bytes of one number in the precision that the denoiser computes in."""

        # The work in one step
        self.pixels = math.prod(base.latent_shape(setup.resolution, setup.resolution)[1:])
        """The latent pixels of one picture."""
        self.attended = self.pixels
        """The latent pixels that pass through the denoiser, including those of a source."""
        self.predictions = 1
        """The denoiser's passes for one picture in one sampling step."""
        if base.takes_negative_prompt:
            self.predictions += 1
        if base.reads_source and base.spec.source_as == "tokens":
            self.attended *= 2 + base.references
        if base.reads_source and base.spec.source_as == "channels":
            self.predictions += 1
        self.images = math.ceil(job.images_per_step / setup.processes)
        """The pictures in one update, for each process."""
        self.preview_area = _preview_area(job, setup.resolution)
        """The area of the largest preview, as a multiple of a training picture's."""
        self.blocks: int = self.training["checkpointing"][-1]["blocks"]
        self.shares = [row["blocks"] / self.blocks for row in self.training["checkpointing"]]
        """The shares of checkpointed blocks that were traced, in rising order."""

        # Counts of parameters
        parameters = profile["parameters"]
        self.denoiser = parameters[base.spec.denoiser]
        self.vae = parameters["vae"]
        self.text = sum(parameters[part] for part in base.spec.text_encoders)
        self.checker = 0.0
        if base.has_safety_checker and job.safety_checker and base.is_full_size:
            self.checker = _SAFETY_CHECKER_PARAMETERS
        self.text_trainable = 0.0
        if job.train_text_encoder:
            self.text_trainable = evaluate(self.training["text"]["trainable"], r=job.rank)
        self.trainable = evaluate(self.training["trainable"], r=job.rank) + self.text_trainable
        self.rank = float(job.rank)
        has_source_layers = base.reads_source and base.spec.source_layers
        self.branch_work = 0.0
        """What the branches of a LoKr or a LoHa compute in a forward pass, as a share of the denoiser's work."""
        self.branch_memory = 0.0
        is_plain_lora = job.adapter == "lora" and not (job.conv_rank or job.embedding_vectors or has_source_layers)
        if base.adapters or (self.method.has_frozen_base and not is_plain_lora):
            self._count_adapters()

        # Bytes of weights
        forms = profile["stored"][base.spec.denoiser]
        in_nf4 = forms[f"{width(setup.mode)} nf4"]
        frozen: float = forms[f"{width(setup.mode)} none"]["bytes"]
        if setup.quantize == "nf4":
            frozen = in_nf4["bytes"]
        elif setup.quantize == "stored":
            frozen -= 2 * self.denoiser * self._saved_share(base.spec.denoiser)
        self.drawing: float = frozen + profile["streamlining"] * self.width
        """The weights that class images and samples are generated with."""
        self.weights = 4 * self.trainable
        """The weights on the device during training."""
        if self.method.has_frozen_base:
            self.drawing += (4 + self.width) * self.trainable  # the adapters, and a cast copy of them
            further_frozen = self.training["streamlining"]
            if job.trains_through_text:
                further_frozen += self.text
            self.weights += frozen + further_frozen * self.width
        if base.training_adapter:
            # Its matrices in bf16, and a copy in the compute dtype that the backward pass keeps.
            self.weights += base.training_adapter.size * (1 + self.width / 2)

        # Working memory that the traces do not have
        self.expanding = 0.0
        """A quantised base is expanded one layer at a time."""
        if setup.quantize != "none":
            self.expanding = in_nf4["expanding"]
        self.slicing = 0
        """Sliced attention holds one slice of scores at a time."""
        if setup.sliced_attention and base.is_full_size:
            self.slicing = _SLICE_BYTES

        self._pass_peak = functools.cache(self._find_pass_peak)
        self.recomputed_flops = functools.cache(self._find_recomputed_flops)
        self.pass_flops = self._at(self.training["flops"], 1)

    def peaks(self, setup: Setup) -> dict[Stage, float]:
        """Return the peak of tensor memory on the device in each stage that the job has."""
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
        """Return the peak while captions are encoded."""
        weights = 0.0
        for part in self.base.spec.text_encoders:
            forms = self.profile["stored"][part]
            on_device = forms[f"{width(setup.text_precision)} disk"]["bytes"]
            if not setup.text_from_disk:
                matrices = forms[f"{width(setup.text_precision)} none"]["bytes"] - on_device
                # A 4-bit encoder keeps some of its layers wide, so it is allowed as much as an 8-bit one.
                on_device += matrices * max(0.5, 1 - self._saved_share(part))
            weights += on_device
        work = self.profile["text_work"]
        if self.base.spec.reads_in_chunks:  # other encoders are traced on a whole text
            work *= self.texts.chunks
        if self.base.encoder_sees_sources:
            source_tokens = (1 + self.base.references) * self.pixels / 4
            work *= 1 + source_tokens / self.base.token_length("text_encoder")
        return float(weights + work)

    def step(self, setup: Setup) -> float:
        """Return the peak in a training step: that of its first pass, of a later pass, or of the update."""
        share = setup.gradient_checkpointing
        if setup.updates_in_backward:
            return self.resident(setup) + self.slicing + self._pass_peak("in_backward", 1, share)

        gradients = 4 * self.trainable
        update = gradients
        if setup.offload_optimizer:
            update += self.optimizer_state(setup) * OFFLOAD_CHUNK * 1.5
        first_images = min(setup.micro_batch, self.images)
        peak = max(self._pass_peak("first", first_images, share), update)

        # A later pass also holds the earlier ones' gradients. With buckets, the first may take a single picture.
        remaining = self.images - (1 if self.mixed_shapes else first_images)
        later_images = min(setup.micro_batch, remaining)
        if later_images:
            peak = max(peak, self._pass_peak("later", later_images, share) + 4 * self.text_trainable)

        total = self.resident(setup) + self.expanding + self.slicing + peak
        if setup.processes > 1:
            total += gradients  # torch's buffer for the gradients that the processes exchange
        return total

    def resident(self, setup: Setup) -> float:
        """Return what stays on the device between steps: weights, optimizer state and the moving average."""
        if setup.offload_optimizer:
            share_of_state = 0.0
        elif setup.optimizer.startswith("paged"):
            share_of_state = 0.1  # the rest makes way when room is needed
        else:
            share_of_state = 1.0
        total = self.weights + self.optimizer_state(setup) * share_of_state
        if self.job.ema and not setup.offload_ema:
            total += 4 * self.trainable
        return total

    def optimizer_state(self, setup: Setup) -> float:
        """Return the size of the optimizer's state in one process."""
        bytes_each = _STATE_BYTES[setup.optimizer]
        # bitsandbytes keeps small tensors' state in fp32, and a low-rank adapter is mostly small tensors.
        if self.method.has_frozen_base and self.job.rank < 16 and "8bit" in setup.optimizer:
            bytes_each = 8.0
        state = self.trainable * bytes_each
        if setup.shard_optimizer:
            state /= setup.processes
        return state

    def encoding(self, setup: Setup) -> float:
        """Return the peak while the VAE encodes photos."""
        return self._vae_peak("encode", setup, setup.encode_tile)

    def sampling(self, setup: Setup) -> float:
        """Return the peak while class images or samples are generated."""
        peak = max(self._denoising(setup.sample_batch, self.width), self._finishing(setup, setup.decode_tile))
        if self.base.reads_source:
            peak = max(peak, self._vae_peak("encode", setup, setup.decode_tile))
        return self.drawing + peak

    def previews(self, setup: Setup) -> float:
        """Return the peak while a preview is generated between training steps."""
        held = self.resident(setup)
        area = self.preview_area
        if self.method.has_frozen_base:
            held += self.trainable * self.width  # a LoRA samples with a cast copy of its weights
            denoising = self._denoising(1, self.width, area)
        else:
            denoising = self._denoising(1, 4, area)  # autocast keeps much of a full fine-tune's pass in fp32
        return held + max(denoising, self._finishing(setup, setup.preview_tile, area))

    def ram(self, setup: Setup) -> float:
        """Return the peak of host RAM, over all processes."""
        parked = self.vae * _BYTES[setup.vae_precision] + self.checker * self.width
        offloaded = 0.0
        if setup.offload_optimizer or setup.optimizer.startswith("paged"):
            offloaded += self.optimizer_state(setup)
        if self.job.ema and setup.offload_ema:
            offloaded += 4 * self.trainable
        peak = parked + offloaded
        if setup.device != "cuda":  # the device's tensors are in RAM too
            peak += max(self.peaks(setup).values()) * _ALLOCATOR_SLACK
        if not self.method.has_frozen_base:  # the export copies the denoiser
            peak = max(peak, self.denoiser * self.width * 1.2)
        return setup.processes * (_PROCESS_RAM[setup.device] + peak)

    def download(self) -> float:
        """Return the size of the base model's download, or 0 for a model on this machine."""
        base = self.base
        files = [*base.parts.values(), base.training_adapter]
        size = float(sum(file.size for file in files if file and file.source))
        if base.link:
            size += base.link.size
        elif base.hub and base.hub.file:
            size += base.file_size or 2 * (self.denoiser + self.vae + self.text)
        if base.lender or (base.hub and not base.hub.file):
            for part in base.parts_in_folder:
                size += self._published_bytes(part)
            size += 2 * self.checker
        return size

    def file_bytes(self, part: str) -> float:
        """Return the size of a part's weights on disk."""
        if part in self.base.parts:
            return self.base.parts[part].size
        return self._published_bytes(part)

    def _published_bytes(self, part: str) -> float:
        """Return the size of a part in its makers' repo: two bytes a weight, but four for the VAE of a transformer."""
        parameters: float = self.profile["parameters"][part]
        is_fp32 = part == "vae" and self.base.spec.has_large_text_encoder
        maker = self.base.lender or self.base.hub
        if part == self.base.spec.denoiser and maker and maker.repo in IN_FP32:
            is_fp32 = True
        return parameters * (4 if is_fp32 else 2) * (1 - self._saved_share(part))

    def _saved_share(self, part: str) -> float:
        """Return the share of a part's 16-bit matrices that its file saves by quantising them."""
        return 1 - self.base.packing_of(part).bits / 16

    def checkpoint(self, setup: Setup) -> float:
        """Return the size of one checkpoint: the weights, any moving average, and the optimizer's whole state."""
        weights = 4 * self.trainable
        if self.job.ema:
            weights *= 2
        state = self.optimizer_state(setup)
        if setup.shard_optimizer:
            state *= setup.processes
        return weights + state

    def mirrored(self, setup: Setup) -> float:
        """Return the size of a mirrored checkpoint. Of a full model, that is only the weights, in half precision."""
        if self.method.has_small_state:
            return self.checkpoint(setup)
        weights = 2 * self.trainable
        if self.job.ema:
            weights *= 2
        return weights

    def has_large_mirror(self, setup: Setup) -> bool:
        """Return whether a mirrored checkpoint is so large that the mirror keeps only one."""
        return not self.method.has_small_state and self.mirrored(setup) > LARGE_COPY

    def export(self) -> float:
        """Return the size of the exported LoRA or model."""
        if self.method.has_frozen_base:
            return 4 * self.trainable
        return (self.denoiser + self.vae + self.text + self.checker) * self.width

    def class_images(self, setup: Setup) -> float:
        """Return the size of all class images as PNG files."""
        if not self.job.preserves_prior:
            return 0.0
        return self.job.num_class_images * setup.resolution**2 * 1.8

    def text_cache(self, setup: Setup) -> float:
        """Return the size of the encoded captions that are in the cache at one time."""
        bytes_each = _BYTES[setup.text_precision]
        if self.base.spec.has_large_text_encoder:
            bytes_each = 2
        count = self.texts.round_size(self.base) or self.texts.count
        return count * self.texts.chunks * self.base.spec.text_numbers(self.base.configs) * bytes_each

    def disk_needs(self, setup: Setup) -> dict[Need, float]:
        """Return the most disk space that each of the job's needs takes."""
        scheduled = retention.most_kept(self.job)
        mirrored = self.mirrored(setup)
        if self.has_large_mirror(setup):
            in_mirror = mirrored + max(self.export(), mirrored)  # beside the next one, or the export
        else:
            in_mirror = mirrored * (2 + scheduled) + self.export()
        return {
            Need.DOWNLOAD: self.download(),
            Need.CLASS_IMAGES: self.class_images(setup),
            Need.TEXT: self.text_cache(setup),
            Need.KEPT_CLASS_IMAGES: self.class_images(setup),
            Need.RUN: self.checkpoint(setup) * (3 + scheduled) + self.export(),
            Need.MIRROR: in_mirror,
        }

    def disk(self, setup: Setup) -> float:
        """Return the disk space that the job takes, without any mirror."""
        needs = self.disk_needs(setup)
        return sum(needs[need] for need in (Need.DOWNLOAD, Need.CLASS_IMAGES, Need.TEXT, Need.RUN))

    def step_seconds(self, setup: Setup, hardware: Hardware, overflow: float = 0.0) -> float:
        """Return a step's rough mean time, for ranking setups. `overflow` is the paged state that does not fit."""
        photos = self.job.batch_size * self.job.gradient_accumulation
        class_images = 0.0
        if self.job.preserves_prior:
            class_images = photos / self.job.prior_every
        # If that is not a whole number, some steps have one class image more than the others.
        fewest, share_with_more = divmod(class_images, 1)
        usual = self._passes_seconds(setup, hardware, photos, fewest)
        more = self._passes_seconds(setup, hardware, photos, fewest + 1)

        moved = 6 * overflow  # bytes that cross the bus
        if setup.offload_optimizer:
            moved += 2 * self.optimizer_state(setup)
        copies_of_weights = 0.0
        if setup.offload_ema:
            copies_of_weights += 2
        if setup.shard_optimizer:
            copies_of_weights += 0.25
        if setup.processes > 1:
            copies_of_weights += 2
        moved += 4 * self.trainable * copies_of_weights
        return usual + share_with_more * (more - usual) + moved / _BUS_BYTES_PER_SECOND

    def picture_seconds(self, setup: Setup, hardware: Hardware, guided_share: float = 1.0) -> float:
        """Return the time to generate one picture, with guidance in this share of its sampling steps."""
        denoise = self._at(self.profile["denoise"]["flops"], 1)
        decode = evaluate(self.profile["decode"]["flops"], 1, self.pixels)
        if not self.base.spec.is_guided(self.job.guidance):
            guided_share = 0.0
        predictions = self.job.sample_steps * (1 + (self.predictions - 1) * guided_share)
        return (predictions * denoise + decode) / self.flop_rate(setup, hardware) / _INFERENCE_SPEED

    def class_image_seconds(self, setup: Setup, hardware: Hardware) -> float:
        """Return the time to generate and encode one class image, shared out among the processes."""
        each = self.picture_seconds(setup, hardware, self.job.class_guided_share)
        return each / setup.processes + self.encode_seconds(setup, hardware)

    def preview_seconds(self, setup: Setup, hardware: Hardware) -> float:
        """Return the time of one preview: its pictures, and the validation loss."""
        pictures = preview_count(vars(self.job)) * self.preview_area * self.picture_seconds(setup, hardware)
        validation = VALIDATION_DRAWS * self._at(self.profile["denoise"]["flops"], 1)
        return pictures + validation / self.flop_rate(setup, hardware)

    def encode_seconds(self, setup: Setup, hardware: Hardware) -> float:
        """Return the time that the VAE takes for one picture, shared out among the processes."""
        flops = evaluate(self.profile["encode"]["flops"], 1, self.pixels)
        return flops / self.flop_rate(setup, hardware) / _INFERENCE_SPEED / setup.processes

    def text_seconds(self, setup: Setup, hardware: Hardware) -> float:
        """Return the time to encode all captions, one at a time."""
        tokens = self.texts.chunks * self.base.spec.chunk_tokens(self.base.configs)
        each = 2 * self.text * tokens / self.flop_rate(setup, hardware) + _TEXT_LAUNCH_SECONDS
        count = self.texts.count
        if self.texts.round_size(self.base):  # each draw's caption is then encoded anew
            count = self.job.steps * self.job.batch_size * self.job.gradient_accumulation
        return float(count * each / setup.processes)

    def recomputed_share(self, setup: Setup) -> float:
        """Return the share of the forward pass's FLOPs that gradient checkpointing computes again."""
        return self.recomputed_flops(setup.gradient_checkpointing) / self._at(self.profile["denoise"]["flops"], 1)

    @staticmethod
    def flop_rate(setup: Setup, hardware: Hardware) -> float:
        """Return the FLOPs a second that training reaches in the setup's precision."""
        rate = hardware.tflops * 1e12
        if setup.device == "cuda":
            rate /= _SLOWDOWN.get(setup.mode, 1)
        return rate

    def _passes_seconds(self, setup: Setup, hardware: Hardware, photos: int, class_images: float) -> float:
        """Return the time of one step's forward and backward passes."""
        images = math.ceil((photos + class_images) / setup.processes)
        share = setup.gradient_checkpointing
        flops = images * (self.pass_flops + self.recomputed_flops(share))
        branches = images * (3 + share) * self.branch_work * self._at(self.profile["denoise"]["flops"], 1)
        if setup.mixed_fp16:  # they are in fp32
            branches *= _SLOWDOWN["fp32"] / _SLOWDOWN["mixed"]
        flops += branches
        if self.job.prior_teacher:
            flops += class_images / setup.processes * self._at(self.profile["denoise"]["flops"], 1)
        launches = math.ceil(images / setup.micro_batch) * self.blocks * (1 + share / 2) * _LAUNCH_SECONDS_PER_BLOCK
        seconds = flops / self.flop_rate(setup, hardware) + launches
        if setup.updates_in_backward:
            seconds += images * self.trainable * _UPDATE_FLOPS / (hardware.tflops * 1e12)
        return seconds

    def _count_adapters(self) -> None:
        """Count the weights of adapters whose ranks differ, and find the single rank that has as many."""
        layers = self.base.layers
        counts: Counter[str] = Counter()
        products = 0.0
        for name, shape in shapes_for(self.job, self.base).items():
            counts[part_of(name)] += weight_count(shape, layers[name])
            if shape.kind != "lora":
                products += product_count(shape, layers[name])
            if shape.kind == "loha":  # one layer's whole change, its two factors and their gradients
                self.branch_memory = max(self.branch_memory, 6 * 4 * math.prod(layers[name]))
        self.branch_work = products / sum(math.prod(shape) for shape in layers.values())
        counts["embedding"] = self.job.embedding_vectors * self.base.spec.text_width(self.base.configs)
        in_denoiser = counts[self.base.spec.denoiser]
        self.trainable = counts.total()
        self.text_trainable = self.trainable - in_denoiser
        self.rank = in_denoiser / evaluate(self.training["trainable"])

    def _find_pass_peak(self, which: str, images: int, share: float) -> float:
        """Return the peak of a "first", "later" or "in_backward" pass, beyond what stays between steps."""
        peak = self._between_rows(share, lambda row: max(self._at(formula, images) for formula in row[which]))
        if self.branch_work:
            peak = peak * _BRANCH_MEMORY + self.branch_memory
        if not self.job.trains_through_text:
            return peak
        # The encoder's activations outlast the denoiser's, and meet all of its gradients.
        if which == "first":
            gradients = 4 * self.trainable
        elif which == "later":
            gradients = 4 * (self.trainable - self.text_trainable)  # `step` adds the encoder's
        else:
            gradients = 0
        cast = 0.0
        if self.method.has_frozen_base and self.width < 4:
            cast = self.text_trainable * self.width
        kept = evaluate(self.training["text"]["kept"], images, self.pixels, self.rank, self.texts.chunks)
        return max(peak, gradients) + cast + kept

    def _find_recomputed_flops(self, share: float) -> float:
        return self._between_rows(share, lambda row: self._at(row["recomputed"], 1))

    def _between_rows(self, share: float, measure: Callable[[dict[str, Any]], float]) -> float:
        """Interpolate `measure` between the two traced amounts of checkpointing that are nearest to `share`."""
        rows = self.training["checkpointing"]
        blocks = round(share * self.blocks)
        index = bisect.bisect_left(rows, blocks, key=lambda row: row["blocks"])
        if rows[index]["blocks"] == blocks:
            return measure(rows[index])
        below = rows[index - 1]
        above = rows[index]
        along: float = (blocks - below["blocks"]) / (above["blocks"] - below["blocks"])
        return measure(below) * (1 - along) + measure(above) * along

    def _denoising(self, pictures: int, bytes_each: int, area: float = 1) -> float:
        share = max(bytes_each / 4, self.base.spec.least_activation_share)
        return (
            self._stage_peak("denoise", self.predictions * pictures, self.attended * area) * share
            + self.expanding
            + self.slicing
        )

    def _finishing(self, setup: Setup, tile: int, area: float = 1) -> float:
        """Return the peak of decoding a picture, or of screening it with the safety checker."""
        return max(self._vae_peak("decode", setup, tile, area), self.checker * self.width * 1.1)

    def _vae_peak(self, stage: str, setup: Setup, tile: int, area: float = 1) -> float:
        """Return the VAE's peak, weights included, in "encode" or "decode". A `tile` of 0 is the whole picture."""
        pixels = self.pixels * area
        if tile:
            pixels = min(pixels, (tile / self.base.pixels_per_latent) ** 2)
        numbers = self.vae + self._stage_peak(stage, 1, pixels) / 4  # it was traced in fp32
        return float(numbers) * _BYTES[setup.vae_precision] + self.slicing

    def _stage_peak(self, stage: str, images: int, pixels: float) -> float:
        return max(evaluate(formula, images, pixels) for formula in self.profile[stage]["peaks"])

    def _at(self, formula: Formula, images: int) -> float:
        """Evaluate one of the denoiser's formulas for this job, with this many images in the pass."""
        return evaluate(formula, images, self.attended, self.rank, self.texts.chunks_in_a_pass(self.base))


def _preview_area(job: Job, side: int) -> float:
    """Return the area of the largest preview, as a multiple of a square of that side."""
    areas = []
    for line in job.preview_prompts:
        options = PreviewPrompt.parse(line).options
        areas.append((options.width or side) * (options.height or side) / side**2)
    return max(areas, default=1.0)
