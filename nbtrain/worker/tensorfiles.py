"""Read and write safetensors files without holding more than a small part of them in RAM."""

from __future__ import annotations

import errno
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nbtrain.core.errors import UserError
from nbtrain.models.header import Header, read_header, sort_metadata
from nbtrain.worker import meter

SHARD_BYTES = 256 * 2**20
_HEADER_ROOM = 2**20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


def read_tensor(file: Path, header: Header, name: str) -> Tensor:
    """Read one tensor into host RAM.

    safetensors' own reader maps the file, which keeps every page that it touches resident.
    """
    if header.dtypes[name] not in _DTYPES:
        raise UserError(f"{file} keeps {name} as {header.dtypes[name]}. Use the model's fp16, bf16 or fp32 version.")
    dtype = _DTYPES[header.dtypes[name]]
    shape = header.shapes[name]
    with meter.uncounted():
        data = read_bytes(file, header.starts[name], math.prod(shape) * dtype.itemsize)
        return meter.on_host(data.view(dtype).view(shape))


def read_bytes(file: Path, start: int, count: int) -> Tensor:
    """Read some of a file's bytes into a tensor."""
    data = torch.empty(count, dtype=torch.uint8)
    with file.open("rb") as stream:
        stream.seek(start)
        stream.readinto(data.numpy().data)
    return data


class TensorFiles(Mapping[str, Tensor]):
    """A mapping from names to the tensors of several files. A tensor is read each time that it is asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.locations: dict[str, tuple[Path, Header]] = {}
        self.headers: list[Header] = []
        for file in files:
            header = read_header(file)
            self.headers.append(header)
            for name in header.shapes:
                self.locations[name] = (file, header)

    def __getitem__(self, name: str) -> Tensor:
        return read_tensor(*self.locations[name], name)

    def __contains__(self, name: object) -> bool:
        return name in self.locations

    def __iter__(self) -> Iterator[str]:
        return iter(self.locations)

    def __len__(self) -> int:
        return len(self.locations)


def write_tensors(tensors: Mapping[str, Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file whose bytes depend only on its contents, with its folder's permissions."""
    with meter.uncounted():
        try:
            save_file({name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}, file, metadata)
        except SafetensorError as error:  # callers expect an OSError when a write fails
            raise OSError(errno.EIO, str(error)) from None
    if len(metadata or ()) > 1:
        sort_metadata(file)
    file.chmod(0o666 & file.parent.stat().st_mode)


def stream_tensors(tensors: Iterable[tuple[str, Tensor]], file: Path, metadata: dict[str, str]) -> None:
    """Write one file from tensors that are never all in RAM. Its header is filled in last, padded with spaces."""
    table: dict[str, object] = {"__metadata__": metadata}
    names = {dtype: name for name, dtype in _DTYPES.items()}
    end = 0
    with file.open("wb") as stream:
        stream.seek(8 + _HEADER_ROOM)
        for name, tensor in tensors:
            table[name] = {
                "dtype": names[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [end, end + tensor.nbytes],
            }
            if tensor.numel():
                end += stream.write(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        header = json.dumps(table).encode().ljust(_HEADER_ROOM)
        assert len(header) == _HEADER_ROOM
        stream.seek(0)
        stream.write(_HEADER_ROOM.to_bytes(8, "little") + header)


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str) -> None:
    """Write tensors into numbered files of about `SHARD_BYTES` each."""
    shard: dict[str, Tensor] = {}
    count = size = 0
    for name, tensor in tensors:
        shard[name] = tensor
        size += tensor.nbytes
        if size >= SHARD_BYTES:
            write_tensors(shard, folder / f"{stem}-{count:03}.safetensors")
            shard = {}
            size = 0
            count += 1
    if shard:
        write_tensors(shard, folder / f"{stem}-{count:03}.safetensors")
