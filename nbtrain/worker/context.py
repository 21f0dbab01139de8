"""Define `Context`, which every stage of a job receives."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from PIL import Image, ImageOps
from torch import nn

from nbtrain import events
from nbtrain.core.files import digest
from nbtrain.core.prompt_weights import Text, read_weights
from nbtrain.data.captions.subject_prompts import as_in_a1111
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job
from nbtrain.tasks import Channel, ModelRequest, Stopped
from nbtrain.worker import meter
from nbtrain.worker.adapters.adapter import Adapter
from nbtrain.worker.adapters.catalog import open_adapter
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.families import open_family
from nbtrain.worker.families.family import Family
from nbtrain.worker.families.values import SamplingSettings, Storage, Tensors
from nbtrain.worker.fp16.clipping import expose_clipping
from nbtrain.worker.patches.attention import SLICING, sliced_attention
from nbtrain.worker.processes import Processes
from nbtrain.worker.sourced_text import EncoderInput, SourcedText

Item = TypeVar("Item")


@dataclass(frozen=True)
class Context:
    """A job with its planned setup, its model family, its processes and its channel to the kernel."""

    job: Job
    setup: Setup
    family: Family
    processes: Processes
    channel: Channel
    disabled_patches: frozenset[str] = frozenset()
    """The names of the patches that failed their check on this machine."""

    @classmethod
    def of(cls, request: ModelRequest, channel: Channel) -> Self:
        """Build the context for a request."""
        family = open_family(request.base, request.job)
        return cls(request.job, request.setup, family, Processes(request.setup), channel)

    @property
    def adapter(self) -> Adapter[Any]:
        """Return the job's kind of adapter."""
        return open_adapter(self.job, self.family.base)

    @property
    def device(self) -> torch.device:
        """Return the device that this process computes on."""
        return self.processes.device

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype of the denoiser's activations."""
        return DTYPES[self.setup.mode]

    @property
    def sampler(self) -> SamplingSettings:
        """Return the job's settings for generating square images at the training resolution."""
        job = self.job
        side = self.setup.resolution
        return SamplingSettings(side, side, job.sample_steps, job.guidance, sampler=job.sampler)

    def emit(self, event: events.Event) -> None:
        """Send an event to the kernel."""
        self.channel.emit(event)

    def notify(self, text: str, code: str = "") -> None:
        """Show the user a notice."""
        self.emit(events.Notice(text, code))

    @property
    def may_overflow(self) -> bool:
        """Return whether a non-finite value should move the job to a safer precision: mixed first, and then fp32."""
        return self.setup.precision == "fp16" and self.family.base.spec.denoiser_overflows_in_fp16

    def storage(self, part: str) -> Storage:
        """Return the form in which a part's frozen weights are kept."""
        base = self.family.base
        is_quantised = part in base.spec.streamed_parts and base.packing_of(part).is_quantised
        if part != base.spec.denoiser:
            if self.setup.text_from_disk:
                return "disk"
            return "stored" if is_quantised else "plain"
        if self.setup.quantize == "nf4":
            return "nf4"
        if self.setup.quantize == "stored" and is_quantised:
            return "stored"
        return "plain"

    def is_mixed(self, part: str) -> bool:
        """Return whether a part runs in the mixed mode, which `nbtrain.worker.fp16` describes."""
        return self.setup.mixed_fp16 and part == self.family.base.spec.denoiser

    def load(self, part: str, dtype: torch.dtype | None = None) -> Any:
        """Load a frozen part onto the device, in the form that the setup asks for."""
        module = self.family.load(part, dtype or self.dtype, self.device, self.storage(part), self.is_mixed(part))
        if part != self.family.base.spec.denoiser:
            return module
        if self.setup.attention == "xformers":
            module.enable_xformers_memory_efficient_attention()
        if self.may_overflow and not self.setup.mixed_fp16:
            expose_clipping(self.family.blocks(module))
        return module

    def apply_patches(self, frozen_denoiser: nn.Module) -> None:
        """Apply the family's enabled patches to a denoiser. Attach any adapters before this."""
        for patch in self.family.patches:
            if patch.name not in self.disabled_patches:
                patch.apply(frozen_denoiser)

    @contextmanager
    def within_limits(self) -> Iterator[None]:
        """Enforce the planned memory limit, and slice attention if the plan says so."""
        attention: AbstractContextManager[None] = nullcontext()
        if self.setup.sliced_attention and SLICING not in self.disabled_patches:
            attention = sliced_attention()
        with meter.limited(self.device, self.setup.memory_limit), attention:
            yield

    def tokens(self, text: EncoderInput) -> Tensors:
        """Tokenize one caption or prompt, and move its tokens to the device."""
        if isinstance(text, str):
            tokens = self.family.tokenize([text])
        elif isinstance(text, SourcedText):
            tokens = self.family.tokenize_with_sources(text.caption, text.read_sources())
        else:
            tokens = self.family.tokenize_weighted(text)
        return {part: ids.to(self.device) for part, ids in tokens.items()}

    def encoder_input(self, caption: Text, photo: Photo, flipped: bool = False) -> EncoderInput:
        """Return what the text encoder is given for a photo: its caption, and for some families its sources too."""
        if not self.family.base.encoder_sees_sources:
            return caption

        def read_sources() -> list[Image.Image]:
            sources = self._reader.all_sources(photo)
            if flipped:
                return [ImageOps.mirror(source) for source in sources]
            return sources

        return SourcedText(str(caption), digest(photo.pixels_key, flipped), read_sources)

    @functools.cached_property
    def _reader(self) -> PhotoReader:
        return PhotoReader(self.job, self.setup.resolution)

    def read_prompt(self, prompt: str) -> Text:
        """Return a prompt that the user typed, with its weights if the family reads them."""
        if not self.family.base.spec.reads_in_chunks:
            return prompt
        return read_weights(as_in_a1111(prompt, self.job))

    def share_with_progress(self, stage: Stage, items: Sequence[Item], units: int = 0) -> Iterator[Item]:
        """Yield this process's share of the items, and report progress out of `units`.

        All processes finish together. If any of them was asked to stop, all raise `Stopped`.
        """
        mine = self.processes.share(items)
        total = units or len(items)
        for done, item in enumerate(mine):
            self.emit(events.Progress(stage, total * done // len(mine), total))
            if self.channel.stop_requested():
                break
            yield item
        if any(self.processes.gather([self.channel.stop_requested()])):
            raise Stopped
        self.emit(events.Progress(stage, total, total))

    def release_memory(self) -> None:
        """Collect garbage, and hand the device's cached memory back to its driver."""
        gc.collect()
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()
