"""`Context`: what every stage of a job has at hand."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from nbtrain import events
from nbtrain.core.job import Job
from nbtrain.planning.setup import Setup
from nbtrain.tasks import Channel, Stopped
from nbtrain.worker.families.family import Family, Sampler, Storage
from nbtrain.worker.families.loading import DTYPES
from nbtrain.worker.processes import Processes

Item = TypeVar("Item")


@dataclass(frozen=True)
class Context:
    job: Job
    setup: Setup
    family: Family
    processes: Processes
    channel: Channel

    @property
    def device(self) -> torch.device:
        return self.processes.device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.setup.precision]

    @property
    def sampler(self) -> Sampler:
        return Sampler(self.setup.resolution, self.setup.resolution, self.job.sample_steps, self.job.guidance)

    def emit(self, event: events.Event) -> None:
        self.channel.emit(event)

    @property
    def may_overflow(self) -> bool:
        """Whether a value that is not finite calls for the safer mode: 16-bit weights, computing in fp32."""
        return self.setup.precision == "fp16" and bool(self.family.base.spec.large_parts)

    def storage(self, part: str) -> Storage:
        if part == self.family.base.spec.denoiser:
            return "nf4" if self.setup.quantize == "nf4" else "plain"
        return "disk" if self.setup.text_from_disk else "plain"

    def load(self, part: str, dtype: torch.dtype | None = None) -> Any:
        module = self.family.load(part, dtype or self.dtype, self.device, self.storage(part))
        if part == self.family.base.spec.denoiser and self.setup.attention == "xformers":
            module.enable_xformers_memory_efficient_attention()
        return module

    def work_through(self, stage: str, items: Sequence[Item], units: int = 0) -> Iterator[Item]:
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
