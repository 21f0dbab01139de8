"""Load a part one tensor at a time, straight into its stored form. One shard can fill most of Colab's RAM."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nbtrain.core.errors import UserError
from nbtrain.core.families.flow import FlowSpec
from nbtrain.models.base import Base
from nbtrain.models.part_files import files_at
from nbtrain.models.weight_names import Place, WeightNames
from nbtrain.worker.families import single_file
from nbtrain.worker.families.packed import EightBit, Packed, Weight, plain
from nbtrain.worker.families.storage import (
    NF4_BLOCK,
    DiskLinear,
    NarrowLinear,
    Nf4Linear,
    PackedLinear,
    ScaledLinear,
    StoredLinear,
)
from nbtrain.worker.families.values import Storage
from nbtrain.worker.families.weight_files import PickledFiles, WeightFiles
from nbtrain.worker.fp16.attention import attend_in_fp16

Source = Callable[[str, torch.Size], Weight]
"""Reads one of a part's weights, given its name in diffusers and its shape."""
# The paths of modulation layers, such as "blocks.0.norm1.linear" or "t_embedder.mlp.0". They work on one row for each
# image, so keeping them in fp32 costs little.
_MODULATION = re.compile(r"norm|mod(?!e_blocks)|time|(^|\.)t_embedder")


def set_up_layers(
    module: Any, base: Base, part: str, dtype: torch.dtype, storage: Storage, blocks: list[nn.Module], mixed: bool
) -> Any:
    """Give a part on the meta device the layers that keep its weights in `storage`, and compute in `dtype`.

    Only `blocks` are quantised. If `mixed`, its products and attention are in fp16, and all else is in fp32.
    """
    module.requires_grad_(False)
    if hasattr(module, "tie_weights"):
        module.tie_weights()  # an empty model has lost its ties
    keep_in_fp32: set[str] = set()
    if part == base.spec.denoiser:
        keep_in_fp32.update(getattr(module, "_keep_in_fp32_modules", None) or ())
    for name, weight in module.named_parameters():  # not its buffers, where position tables need their precision
        if keep_in_fp32.isdisjoint(name.split(".")):
            weight.data = weight.data.to(dtype)
        else:
            weight.data = weight.data.to(torch.float32)

    large = part in base.spec.streamed_parts
    widest = torch.bfloat16 if base.is_full_size else torch.float32
    quantised = {layer for block in blocks for layer in block.modules()}
    for path, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            in_fp16 = mixed and not _MODULATION.search(path)
            if layer in quantised and storage == "stored":
                module.set_submodule(path, PackedLinear.stand_in(layer, dtype, in_fp16))
            elif layer in quantised and layer.weight.numel() % NF4_BLOCK == 0:
                module.set_submodule(path, Nf4Linear(layer, dtype, in_fp16))
            elif in_fp16:
                module.set_submodule(path, ScaledLinear(layer))
            elif large and storage == "disk":
                module.set_submodule(path, DiskLinear(layer, dtype))
            elif large and dtype == torch.float32:
                module.set_submodule(path, NarrowLinear(layer, dtype, widest))
        elif isinstance(layer, nn.Embedding) and large and dtype == torch.float32:
            layer.weight.data = layer.weight.data.to(widest)
            layer.register_forward_hook(lambda _layer, _inputs, output: output.to(dtype))
    if mixed:
        attend_in_fp16(module)
    return module


def fill(module: nn.Module, base: Base, part: str, device: torch.device, dtype: torch.dtype, storage: Storage) -> None:
    """Read the weights of a part whose layers have been set up on the meta device, to compute in `dtype`.

    If `storage` is "stored", each linear layer that the file has quantised stays so.
    """
    source = source_of(base, part)
    if device.type == "mps":
        source = functools.partial(_without_fp8, source)
    saved_buffers = module.state_dict().keys()
    for path, layer in list(module.named_modules()):
        prefix = f"{path}." if path else ""
        own = dict(layer.named_parameters(recurse=False))
        if isinstance(layer, nn.Linear):
            read = functools.partial(source, f"{prefix}weight", torch.Size([layer.out_features, layer.in_features]))
            layer = _filled_linear(layer, read, device, dtype, storage)
            module.set_submodule(path, layer)
            own = {name: weight for name, weight in own.items() if name == "bias"}
        for name, empty in own.items():
            weight = plain(source(prefix + name, empty.shape), empty.dtype, device)
            setattr(layer, name, nn.Parameter(weight.to(device, empty.dtype), False))
        for name, empty_buffer in layer.named_buffers(recurse=False):
            if (
                prefix + name in saved_buffers and empty_buffer.is_floating_point()
            ):  # FLUX.2's VAE has its statistics so
                setattr(layer, name, plain(source(prefix + name, empty_buffer.shape), torch.float32, device).float())


def source_of(base: Base, part: str) -> Source:
    """Return a function that reads the part's weights, from its single file or from its folder."""
    path = base.path_of(part)
    spec = base.spec
    if not isinstance(spec, FlowSpec) and not path.is_dir():
        return single_file.source(base, part)
    paths = files_at(path)
    files: WeightFiles | PickledFiles
    if any(file.suffix == ".bin" for file in paths):
        files = PickledFiles(paths)
    else:
        files = WeightFiles(paths, path)
    names = None
    if isinstance(spec, FlowSpec):
        names = WeightNames(spec, base.configs, part)

    def read(name: str, shape: torch.Size) -> Weight:
        place: Place | None = Place(name)
        if names:
            place = names.find(files.header, name)
        advice = f"Download it again, or use a file of {spec.title}."
        if place is None or place.name not in files.header.shapes:
            raise UserError(f"{path} lacks {name}. {advice}", code="weight_is_missing")
        if not place.holds(files.header, shape.numel()):
            raise UserError(f"{path} has a {name} that does not match its config. {advice}", code="other_shape")
        return _cut_out(files.read(place.name), place, shape)

    return read


def _cut_out(weight: Weight, place: Place, shape: torch.Size) -> Weight:
    """Return the part of a file's tensor that is the weight of this `shape`."""
    rows = None
    if place.rows:
        rows = torch.arange(place.rows.start, place.rows.stop)
    if place.has_swapped_halves:
        rows = torch.arange(shape[0]).roll(shape[0] // 2)
    if isinstance(weight, Packed):
        if weight.columns == shape[-1] and len(shape) == 2:
            return weight if rows is None else weight.rows(rows)
        weight = weight.decoded(torch.float32)
    if rows is not None:
        weight = weight.reshape(place.all_rows or shape[0], -1)[rows]
    return weight.reshape(shape)


def _filled_linear(
    layer: nn.Linear, read: Callable[[], Weight], device: torch.device, dtype: torch.dtype, storage: Storage
) -> nn.Linear:
    """Return the layer with its weight, or another in its place that keeps the weight quantised."""
    if isinstance(layer, DiskLinear):
        layer.load_weight(read, device)
        return layer
    weight = read()
    if storage == "stored" and isinstance(weight, Packed):
        in_fp16 = getattr(layer, "in_fp16", False)
        packed_layer = PackedLinear(layer, dtype, in_fp16, weight.map(lambda tensor: tensor.to(device)))
        if in_fp16:
            packed_layer.choose_scale(device)
        return packed_layer
    if isinstance(layer, StoredLinear):
        layer.load_weight(lambda: weight, device)
    else:
        own_dtype = layer.weight.dtype
        layer.weight = nn.Parameter(plain(weight, own_dtype, device).to(device, own_dtype), False)
    return layer


def _without_fp8(source: Source, name: str, shape: torch.Size) -> Weight:
    """Read a weight for an Apple GPU, which has no fp8."""
    weight = source(name, shape)
    if isinstance(weight, EightBit) and weight.values.is_floating_point():
        return weight.decoded(torch.bfloat16)
    return weight
