"""Coordinate the processes that share a job. With the usual single process, nothing is communicated."""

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
    """This process's rank and device, and the collective operations that training needs."""

    def __init__(self, setup: Setup) -> None:
        self.rank = 0
        self.size = setup.processes
        self.device = torch.device(setup.device)
        if setup.device == "cuda":
            self.device = torch.device("cuda", 0)
        if self.size > 1:
            # The others wait while the first process previews or saves.
            state = PartialState(cpu=setup.device == "cpu", timeout=timedelta(hours=2))
            self.rank = state.process_index
            self.size = state.num_processes
            if setup.device != "cpu":
                self.device = state.device

    @property
    def is_main(self) -> bool:
        """Return whether this is the first process, which saves and previews."""
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return the items that this process should work on."""
        return items[self.rank :: self.size]

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over all processes."""
        if self.size == 1:
            return values
        return reduce(values, "sum")

    def from_main(self, decide: Callable[[], Item]) -> Item:
        """Call `decide` in the first process only, and return its result in every process."""
        decided = []
        if self.is_main:
            decided.append(decide())
        return self.gather(decided)[0]

    def gather(self, items: list[Any]) -> list[Any]:
        """Wait for every process, and return all their items in order of rank."""
        if self.size == 1:
            return items
        return list(gather_object(items))
