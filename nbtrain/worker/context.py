"""`Context`: what every stage of a job has at hand."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import nn

from nbtrain import events
from nbtrain.events import Stage
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job
from nbtrain.tasks import Channel, ModelRequest, Stopped
from nbtrain.worker import meter
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.families import open_family
from nbtrain.worker.families.family import Family
from nbtrain.worker.families.values import Sampler, Storage, Tensors
from nbtrain.worker.fp16.clipping import expose_clipping
from nbtrain.worker.patches.attention import SLICING, sliced_attention
from nbtrain.worker.processes import Processes

Item = TypeVar("Item")


@dataclass(frozen=True)
class Context:
    job: Job
    setup: Setup
    family: Family
    processes: Processes
    channel: Channel
    stock: frozenset[str] = frozenset()
    """Patches that are left out, by name."""

    @classmethod
    def of(cls, request: ModelRequest, channel: Channel) -> Self:
        return cls(
            request.job, request.setup, open_family(request.base, request.job), Processes(request.setup), channel
        )

    @property
    def device(self) -> torch.device:
        return self.processes.device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.setup.mode]

    @property
    def sampler(self) -> Sampler:
        job, side = self.job, self.setup.resolution
        by_source = job.source_guidance if job.has_pairs else None
        return Sampler(side, side, job.sample_steps, job.guidance, source_guidance=by_source, sampler=job.sampler)

    def emit(self, event: events.Event) -> None:
        self.channel.emit(event)

    def say(self, text: str) -> None:
        self.emit(events.Notice(text))

    @property
    def may_overflow(self) -> bool:
        """Whether a value that is not finite calls for a safer mode: first the mixed one, and then fp32."""
        return self.setup.precision == "fp16" and self.family.base.spec.denoiser_overflows_in_fp16

    def storage(self, part: str) -> Storage:
        if part == self.family.base.spec.denoiser:
            return "nf4" if self.setup.quantize == "nf4" else "plain"
        return "disk" if self.setup.text_from_disk else "plain"

    def is_mixed(self, part: str) -> bool:
        return self.setup.mixed_fp16 and part == self.family.base.spec.denoiser

    def load(self, part: str, dtype: torch.dtype | None = None) -> Any:
        module = self.family.load(part, dtype or self.dtype, self.device, self.storage(part), self.is_mixed(part))
        if part != self.family.base.spec.denoiser:
            return module
        if self.setup.attention == "xformers":
            module.enable_xformers_memory_efficient_attention()
        if self.may_overflow and not self.setup.mixed_fp16:
            expose_clipping(self.family.blocks(module))
        return module

    def apply_patches(self, frozen_denoiser: nn.Module) -> None:
        """Its adapters are attached first."""
        for patch in self.family.patches:
            if patch.name not in self.stock:
                patch.apply(frozen_denoiser)

    @contextmanager
    def within_limits(self) -> Iterator[None]:
        """Hold all work to the memory that was planned."""
        attention = sliced_attention() if self.setup.sliced_attention and SLICING not in self.stock else nullcontext()
        with meter.limited(self.device, self.setup.memory_limit), attention:
            yield

    def tokens(self, caption: str) -> Tensors:
        return {part: ids.to(self.device) for part, ids in self.family.tokenize([caption]).items()}

    def work_through(self, stage: Stage, items: Sequence[Item], units: int = 0) -> Iterator[Item]:
        """This process's share of the items, with progress out of `units`. Ends for all processes together."""
        mine, total = self.processes.share(items), units or len(items)
        for done, item in enumerate(mine):
            self.emit(events.Progress(stage, total * done // len(mine), total))
            if self.channel.stop_requested():
                break
            yield item
        if any(self.processes.gather([self.channel.stop_requested()])):
            raise Stopped
        self.emit(events.Progress(stage, total, total))

    def release_memory(self) -> None:
        gc.collect()
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()
