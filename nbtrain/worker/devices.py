"""Keep tensors in host RAM, and bring them to the device only while they are used."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from nbtrain.planning.setup import OFFLOAD_CHUNK
from nbtrain.worker import meter

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "mixed": torch.float32}
HOST = torch.device("cpu")
Key = TypeVar("Key")
Value = TypeVar("Value", bound=Tensor)
_ALIGNMENT = 256
_PIECE_BYTES = 2**24  # torch rounds pinned memory up to a power of two, so one large piece could waste half


def wait_for(device: torch.device) -> None:
    """Block until the device has finished all queued work."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


@contextmanager
def moved_to(module: Any, device: torch.device) -> Iterator[Any]:
    """Move a frozen module from the host to `device` for the length of a `with` block."""
    host_data = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
    try:
        for tensor, data in host_data:
            tensor.data = meter.to_device(meter.on_host(data), device)
        yield module
    finally:
        for tensor, data in host_data:
            tensor.data = data


class Offloaded(Generic[Key]):
    """Tensors that are kept in pinned RAM and updated on the device. They are copied as one asynchronous block."""

    def __init__(self, tensors: Mapping[Key, Tensor], device: torch.device) -> None:
        self.device = device
        self.size = 0
        self.places: dict[Key, tuple[slice, torch.dtype, torch.Size]] = {}
        for key, tensor in tensors.items():
            self.places[key] = slice(self.size, self.size + tensor.nbytes), tensor.dtype, tensor.shape
            self.size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        self.pieces: list[Tensor] = []
        for start in range(0, self.size, _PIECE_BYTES):
            self.pieces.append(self._piece(min(_PIECE_BYTES, self.size - start)))
        self.write(tensors)

    @contextmanager
    def on_device(self) -> Iterator[dict[Key, Tensor]]:
        """Yield the tensors on the device, and copy any changes back. They are valid only inside the `with` block."""
        block = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        queued = self.device.type == "cuda"
        transfers = list(zip(self.pieces, block.split(_PIECE_BYTES), strict=False))
        for piece, part in transfers:
            part.copy_(piece, non_blocking=queued)
        tensors = self._views(block)
        yield tensors
        tensors.clear()
        for piece, part in transfers:
            piece.copy_(part, non_blocking=queued)

    def read(self) -> dict[Key, Tensor]:
        """Return copies on the host. This needs no device memory, so it works after that has run out."""
        wait_for(self.device)
        with meter.uncounted():
            block = torch.cat([torch.empty(0, dtype=torch.uint8), *self.pieces])
        return {key: meter.to_host(tensor) for key, tensor in self._views(meter.on_host(block)).items()}

    def write(self, tensors: Mapping[Key, Tensor]) -> None:
        """Replace the stored values with those of `tensors`. This needs no device memory either."""
        wait_for(self.device)
        with meter.uncounted():
            block = torch.empty(self.size, dtype=torch.uint8)
            for key, place in self._views(block).items():
                place.copy_(tensors[key].detach())
            for piece, part in zip(self.pieces, block.split(_PIECE_BYTES), strict=False):
                piece.copy_(part)

    def _views(self, block: Tensor) -> dict[Key, Tensor]:
        return {key: block[span].view(dtype).view(shape) for key, (span, dtype, shape) in self.places.items()}

    def _piece(self, size: int) -> Tensor:
        if self.device.type == "cuda":
            with suppress(RuntimeError):  # WSL pins only so much. Copies then wait, and give the same result.
                return torch.empty(size, dtype=torch.uint8, pin_memory=True)
        with meter.uncounted():
            return meter.on_host(torch.empty(size, dtype=torch.uint8))


class Resident(Generic[Key]):
    """Copies of tensors that stay on the device, with the interface of `Offloaded`."""

    def __init__(self, tensors: Mapping[Key, Tensor]) -> None:
        self.tensors = {key: tensor.detach().clone() for key, tensor in tensors.items()}

    def on_device(self) -> nullcontext[dict[Key, Tensor]]:
        """Return a context that yields the tensors, which are on the device already."""
        return nullcontext(self.tensors)

    def read(self) -> dict[Key, Tensor]:
        """Return the tensors themselves, without copying them."""
        return self.tensors

    def write(self, tensors: Mapping[Key, Tensor]) -> None:
        """Replace the stored values with those of `tensors`."""
        for key, place in self.tensors.items():
            place.copy_(tensors[key].detach())


def in_chunks(weights: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
    """Split weights into the groups whose offloaded state is moved to the device together."""
    limit = OFFLOAD_CHUNK * sum(weight.numel() for weight in weights.values())
    chunk: dict[str, Value] = {}
    size = 0
    for name, weight in weights.items():
        if chunk and size + weight.numel() > limit:
            yield chunk
            chunk = {}
            size = 0
        chunk[name] = weight
        size += weight.numel()
    yield chunk
