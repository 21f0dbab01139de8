"""Read one weight at a time from the files of a part, in whatever format they keep it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nbtrain.core.errors import UserError
from nbtrain.models import gguf_header
from nbtrain.models.header import Header, joined
from nbtrain.models.packing import NF4_STATE, Form, form_of, scale_name, unknown_format
from nbtrain.worker import meter
from nbtrain.worker.families.packed import EightBit, FourBit, GgufBlocks, Packed, Weight, hadamard_signs
from nbtrain.worker.tensorfiles import TensorFiles, read_bytes

_USUAL_GROUP = 256
_GROUPS = (4, 16, 64, 256, 1024, 4096)
_MARKED_FORMATS = {Form.INT8: ("int8_tensorwise",), Form.FP8: ("float8_e4m3fn", "float8_e5m2"), Form.NVFP4: ("nvfp4",)}
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NVFP4_BLOCK = 16


class WeightFiles:
    """The weights in a safetensors or GGUF file, or in several shards. `label` names them in messages."""

    def __init__(self, files: Iterable[Path], label: Path) -> None:
        self.tensors = TensorFiles(files)
        self.header = joined(self.tensors.headers)
        self.label = str(label)

    def read(self, name: str) -> Weight:
        """Read a weight into host RAM. A quantised matrix stays quantised."""
        form = form_of(self.header, name)
        if form is None:
            raise unknown_format(self.label, name, self.header.dtypes[name])
        if form is Form.PLAIN:
            return self.tensors[name]
        readers = {
            Form.FP8: self._eight_bit,
            Form.INT8: self._eight_bit,
            Form.NF4: self._nf4,
            Form.NVFP4: self._nvfp4,
            Form.GGUF: self._gguf,
        }
        mark = self._mark(name)
        if "format" in mark and mark["format"] not in _MARKED_FORMATS.get(form, ()):
            raise unknown_format(self.label, name, str(mark["format"]))
        with meter.uncounted():
            weight = readers[form](name)
        if isinstance(weight, Packed):
            return weight.map(meter.on_host)
        return meter.on_host(weight)

    def _mark(self, name: str) -> dict[str, Any]:
        """Return what ComfyUI notes about a layer's format, in a tensor beside it or else in the file's metadata."""
        layer = name.removesuffix(".weight")
        try:
            if f"{layer}.comfy_quant" in self.tensors:
                mark = self._json(f"{layer}.comfy_quant")
            else:
                layers = json.loads(self.header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
                mark = layers.get(layer) or layers.get(layer.removeprefix("model.diffusion_model.")) or {}
            return dict(mark.get("params", {}) | mark)
        except (ValueError, AttributeError, TypeError):
            raise self._damaged(name) from None

    def _json(self, name: str) -> Any:
        return json.loads(self.tensors[name].numpy().tobytes())

    def _damaged(self, name: str) -> UserError:
        return UserError(
            f"{self.label} is damaged: what it says of the format of {name} is wrong. Download it again.",
            code="damaged_quantisation",
        )

    def _eight_bit(self, name: str) -> Weight:
        values = self.tensors[name]
        scale = scale_name(self.header, name)
        scales = torch.ones(())  # a file may simply be cast to fp8
        if scale:
            scales = self.tensors[scale].float()
        if values.ndim != 2:
            by_row = values.float().reshape(scales.numel(), -1) * scales.reshape(-1, 1)
            return by_row.view(values.shape)

        mark = self._mark(name)
        signs = None
        if mark.get("convrot"):
            group = mark.get("convrot_groupsize", _USUAL_GROUP)
            if group not in _GROUPS or values.shape[1] % group:
                raise self._damaged(name)
            signs = hadamard_signs(group)
        return EightBit(values, scales.reshape(-1, 1).expand(len(values), 1).contiguous(), signs)

    def _nf4(self, name: str) -> Weight:
        state = self._json(name + NF4_STATE)
        scales = self.tensors[f"{name}.absmax"]
        if f"{name}.nested_absmax" in self.tensors:  # the scales are quantised in turn
            outer_scales = self.tensors[f"{name}.nested_absmax"].repeat_interleave(state["nested_blocksize"])
            scales = self.tensors[f"{name}.nested_quant_map"][scales.int()] * outer_scales[: len(scales)]
            scales += state["nested_offset"]
        codes = self.tensors[name].view(torch.uint8)
        table = self.tensors[f"{name}.quant_map"].float()
        rows, columns = state["shape"]
        block = state["blocksize"]
        if columns % block == 0:
            return FourBit(codes.view(rows, -1), scales.float().view(rows, -1), table, is_nf4=True)
        # Its blocks run across the ends of its rows, which only a small matrix has.
        each_pair = FourBit(codes.view(-1, 1), scales.repeat_interleave(block // 2)[: len(codes), None], table, True)
        return each_pair.decoded(torch.float32).flatten()[: rows * columns].view(rows, columns)

    def _nvfp4(self, name: str) -> Weight:
        codes = self.tensors[name]
        rows = len(codes)
        blocks = 2 * codes.shape[1] // _NVFP4_BLOCK
        # The scales lie in the order in which cuBLAS reads them: in tiles of 128 rows by 4 blocks.
        tiles = self.tensors[f"{name}_scale"].view(torch.float8_e4m3fn).float()
        tiles = tiles.reshape(math.ceil(rows / 128), math.ceil(blocks / 4), 32, 4, 4)
        scales = tiles.permute(0, 3, 2, 1, 4).reshape(len(tiles) * 128, -1)[:rows, :blocks]
        table = torch.tensor([*_FP4_SIZES, *(-size for size in _FP4_SIZES)])
        return FourBit(codes, scales * self.tensors[f"{name}_scale_2"].float(), table, is_nf4=False)

    def _gguf(self, name: str) -> Weight:
        file, header = self.tensors.locations[name]
        shape = header.shapes[name]
        values, block_bytes = gguf_header.block_of(header.dtypes[name])
        data = read_bytes(file, header.starts[name], math.prod(shape) // values * block_bytes)
        matrix = GgufBlocks(data.view(math.prod(shape[:-1]), -1), header.dtypes[name], shape[-1])
        if len(shape) == 2:
            return matrix
        return matrix.decoded(torch.float32).view(shape)


class PickledFiles:
    """The weights in .bin files, which cannot be read one at a time."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.tensors: dict[str, Tensor] = {}
        for file in files:
            self.tensors |= torch.load(file, "cpu", weights_only=True)
        shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        self.header = Header(shapes, {}, dict.fromkeys(shapes, "F32"))

    def read(self, name: str) -> Weight:
        """Return a weight."""
        return self.tensors[name]
