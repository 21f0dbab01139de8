"""Load a part one tensor at a time, straight into its stored form. One shard can fill most of Colab's RAM."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nbtrain.core.errors import UserError
from nbtrain.models.base import Base
from nbtrain.models.downloads import weight_files
from nbtrain.worker.families import single_file
from nbtrain.worker.families.storage import NF4_BLOCK, DiskLinear, NarrowLinear, Nf4Linear, ScaledLinear, StoredLinear
from nbtrain.worker.families.values import Storage
from nbtrain.worker.fp16.attention import attend_in_fp16
from nbtrain.worker.tensorfiles import TensorFiles

Source = Callable[[str, torch.Size], Tensor]
_LEVELS = ("", "model.", "language_model.", "model.language_model.")
# The paths of modulation layers, such as "blocks.0.norm1.linear" or "t_embedder.mlp.0". They work on one row for each
# image, so keeping them in fp32 costs little.
_MODULATION = re.compile(r"norm|mod|time|(^|\.)t_embedder")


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
            if layer in quantised and layer.weight.numel() % NF4_BLOCK == 0:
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


def fill(module: nn.Module, base: Base, part: str, device: torch.device) -> None:
    """Read the weights of a part whose layers have been set up on the meta device."""
    source = _source(base, part)
    for path, layer in module.named_modules():
        prefix = f"{path}." if path else ""
        own = dict(layer.named_parameters(recurse=False))
        if isinstance(layer, StoredLinear):
            shape = torch.Size([layer.out_features, layer.in_features])
            layer.load_weight(functools.partial(source, f"{prefix}weight", shape), device)
            own = {name: weight for name, weight in own.items() if name == "bias"}
        for name, weight in own.items():
            setattr(layer, name, nn.Parameter(source(prefix + name, weight.shape).to(device, weight.dtype), False))


def _source(base: Base, part: str) -> Source:
    """Return a function that reads one of the part's weights, from its single file or else from its folder."""
    if base.file_of(part):
        return single_file.source(base, part)
    assert base.folder
    folder = base.folder / part
    files = [folder / name for name in weight_files(os.listdir(folder))[0] if not name.endswith(".json")]
    tensors: Mapping[str, Tensor]
    if all(file.suffix == ".safetensors" for file in files):
        tensors = TensorFiles(files)
    else:
        loaded = (torch.load(file, "cpu", weights_only=True) for file in files)
        tensors = {name: tensor for shard in loaded for name, tensor in shard.items()}

    def read(name: str, shape: torch.Size) -> Tensor:
        # A language model's file has more levels than its body, and T5's keeps its embedding under a shared name.
        names = [*(level + name for level in _LEVELS), name.replace("encoder.embed_tokens.", "shared.")]
        tensor = next((tensors[one] for one in names if one in tensors), None)
        advice = "Download the model again, in its original, unquantised form."
        if tensor is None:
            raise UserError(f"{folder} lacks {name}. {advice}")
        if tensor.shape != shape:
            raise UserError(f"{folder} has a {name} that does not match its config. {advice}")
        return tensor

    return read
