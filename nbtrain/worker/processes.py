"""The processes that share a job. Usually there is one, and all of this does nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import Tensor

from nbtrain.planning.setup import Setup

Item = TypeVar("Item")


class Processes:
    def __init__(self, setup: Setup) -> None:
        self.rank, self.size = 0, setup.processes
        self.device = torch.device(setup.device, 0) if setup.device == "cuda" else torch.device(setup.device)
        if self.size > 1:
            # The others wait while the first process previews or saves.
            state = PartialState(cpu=setup.device == "cpu", timeout=timedelta(hours=2))
            self.rank, self.size = state.process_index, state.num_processes
            self.device = self.device if setup.device == "cpu" else state.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def sum(self, values: Tensor) -> Tensor:
        total: Tensor = reduce(values, "sum") if self.size > 1 else values
        return total

    def from_main(self, decide: Callable[[], Item]) -> Item:
        """What the first process decides, in all of them."""
        decided: list[Item] = self.gather([decide()] if self.is_main else [])
        return decided[0]

    def gather(self, items: list[Any]) -> list[Any]:
        """Every process's items, in order of rank. This also waits for all of them."""
        return list(gather_object(items)) if self.size > 1 else items
