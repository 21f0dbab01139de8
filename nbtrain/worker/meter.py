"""Count live tensor bytes. This enforces `memory_limit` on a CPU, and measures traces on fake tensors."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nbtrain.core.files import GIB

Module = TypeVar("Module", bound=nn.Module)
_active: list[Meter] = []


class Meter(TorchDispatchMode):
    """While it is active, every new storage counts as the device's until it is freed."""

    def __init__(self, limit_bytes: float = float("inf")) -> None:
        super().__init__()
        self.limit = limit_bytes
        self.live = self.peak = 0
        self.paused = False
        self.sizes: dict[int, int] = {}

    def __enter__(self) -> Self:
        _active.append(self)
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        _active.pop()
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.paused:
            for output in result if isinstance(result, tuple | list) else (result,):
                if isinstance(output, Tensor):
                    self.count(output)
        return result

    def count(self, tensor: Tensor, on_device: bool = True) -> None:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self.sizes:
            return
        size = self.sizes[key] = storage.nbytes() if on_device else 0
        weakref.finalize(storage, lambda: self.change(-self.sizes.pop(key))).atexit = False
        self.change(size)
        if size and self.live > self.limit:
            raise torch.OutOfMemoryError(
                f"Out of memory: tensors passed the memory_limit of {self.limit / GIB:.3g} GiB."
            )

    def change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


@contextmanager
def uncounted() -> Iterator[None]:
    """For work that happens in host RAM when there is a GPU."""
    before = [meter.paused for meter in _active]
    for meter in _active:
        meter.paused = True
    try:
        yield
    finally:
        for meter, paused in zip(_active, before, strict=True):
            meter.paused = paused


def counted(module: Module) -> Module:
    for meter in _active:
        for tensor in [] if meter.paused else module.parameters():
            meter.count(tensor)
    return module


def on_host(tensor: Tensor) -> Tensor:
    """Mark a tensor that was made uncounted, so that its views are not counted either."""
    for meter in _active:
        meter.count(tensor, on_device=False)
    return tensor


def to_host(tensor: Tensor) -> Tensor:
    with uncounted():
        return on_host(tensor.detach().to("cpu", copy=True))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for a card, which takes its copy of the values at once. An Apple GPU would read them later."""
    # With a meter on a CPU, the copy stands for the transfer.
    return tensor.to(device, copy=bool(_active), non_blocking=device.type == "cuda")


@contextmanager
def limited(device: torch.device, limit_gib: float | None) -> Iterator[None]:
    if limit_gib is None or device.type == "cpu":
        with nullcontext() if limit_gib is None else Meter(limit_gib * GIB):
            yield
        return
    _set_share(device, limit_gib)
    try:
        yield
    finally:
        _set_share(device, None)  # a warm worker's next request may have no limit


def _set_share(device: torch.device, limit_gib: float | None) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (limit_gib or math.inf) * GIB / total), device)
    else:
        total = torch.mps.recommended_max_memory()
        torch.mps.set_per_process_memory_fraction(min(1.0, (limit_gib or math.inf) * GIB / total))


def peak_gib(device: torch.device) -> float | None:
    """The most tensor memory held since the last call, where that is measured."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak / GIB
    if not _active:
        return None
    peak, _active[-1].peak = _active[-1].peak, _active[-1].live
    return peak / GIB
