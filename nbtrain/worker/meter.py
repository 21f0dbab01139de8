"""Count live tensor bytes. This enforces `memory_limit` on a CPU, and measures traces on fake tensors."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nbtrain.core.files import GIB

Module = TypeVar("Module", bound=nn.Module)
_active: list[Meter] = []


class Meter(TorchDispatchMode):
    """A dispatch mode that counts every new tensor storage as device memory until it is freed."""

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
        if self.paused:
            return result
        outputs = result if isinstance(result, tuple | list) else (result,)
        for output in outputs:
            if isinstance(output, Tensor):
                self.count(output)
        return result

    def count(self, tensor: Tensor, on_device: bool = True) -> None:
        """Start tracking a tensor's storage, and raise if that passes the limit. A host tensor counts as 0 bytes."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self.sizes:
            return
        size = storage.nbytes() if on_device else 0
        self.sizes[key] = size
        finalizer = weakref.finalize(storage, lambda: self.change(-self.sizes.pop(key)))
        finalizer.atexit = False
        self.change(size)
        if size and self.live > self.limit:
            raise torch.OutOfMemoryError(
                f"Out of memory: tensors passed the memory_limit of {self.limit / GIB:.3g} GiB."
            )

    def change(self, size: int) -> None:
        """Record that `size` bytes were allocated, or freed if it is negative."""
        self.live += size
        self.peak = max(self.peak, self.live)


@contextmanager
def uncounted() -> Iterator[None]:
    """Pause all meters, for work that would happen in host RAM on a machine with a GPU."""
    before = [meter.paused for meter in _active]
    for meter in _active:
        meter.paused = True
    try:
        yield
    finally:
        for meter, paused in zip(_active, before, strict=True):
            meter.paused = paused


def counted(module: Module) -> Module:
    """Count a module's parameters as device memory, and return the module."""
    for meter in _active:
        if meter.paused:
            continue
        for tensor in module.parameters():
            meter.count(tensor)
    return module


def on_host(tensor: Tensor) -> Tensor:
    """Mark a tensor as host memory, so that its views are not counted either, and return it."""
    for meter in _active:
        meter.count(tensor, on_device=False)
    return tensor


def to_host(tensor: Tensor) -> Tensor:
    """Return a detached copy of a tensor in host RAM."""
    with uncounted():
        return on_host(tensor.detach().to("cpu", copy=True))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to the device.

    The copy is asynchronous only on CUDA, which takes its own copy of the values at once. An Apple GPU would read them
    later, when they may have been freed.
    """
    # With a meter on a CPU, the copy stands for the transfer.
    return tensor.to(device, copy=bool(_active), non_blocking=device.type == "cuda")


@contextmanager
def limited(device: torch.device, limit_gib: float | None) -> Iterator[None]:
    """Limit the device's tensor memory inside a `with` block. None means no limit."""
    if limit_gib is None:
        yield
    elif device.type == "cpu":
        with Meter(limit_gib * GIB):
            yield
    else:
        _set_memory_fraction(device, limit_gib)
        try:
            yield
        finally:
            _set_memory_fraction(device, None)  # a warm worker's next request may have no limit


def _set_memory_fraction(device: torch.device, limit_gib: float | None) -> None:
    limit_bytes = (limit_gib or float("inf")) * GIB
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total), device)
    else:
        total = torch.mps.recommended_max_memory()
        torch.mps.set_per_process_memory_fraction(min(1.0, limit_bytes / total))


def peak_gib(device: torch.device) -> float | None:
    """Return the peak tensor memory since the last call, or None where nothing measures it."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak / GIB
    if not _active:
        return None
    meter = _active[-1]
    peak = meter.peak
    meter.peak = meter.live
    return peak / GIB
