"""Write a transformer with a LoRA merged in. Only one of its weights is in RAM at a time."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nbtrain.core.families.flow import FlowSpec
from nbtrain.core.files import write_json
from nbtrain.models.downloads import INDEXES, component_files
from nbtrain.models.weight_names import WeightNames
from nbtrain.settings.private import config_without_paths
from nbtrain.worker.context import Context
from nbtrain.worker.devices import HOST
from nbtrain.worker.export import metadata
from nbtrain.worker.families import streaming
from nbtrain.worker.families.packed import plain
from nbtrain.worker.tensorfiles import stream_tensors

Reader = Callable[[], Tensor]


def write_single_file(context: Context, weights: Mapping[str, Tensor], file: Path) -> None:
    """Write the transformer alone, under the names that ComfyUI's files have."""
    base = context.family.base
    spec = base.spec
    assert isinstance(spec, FlowSpec)
    names = WeightNames(spec, base.configs, spec.denoiser)
    readers = _readers(context, weights, spec.denoiser)
    members = defaultdict(list)
    for name in readers:
        members[names.original(name).name].append(name)

    def first_row(name: str) -> int:
        return (names.original(name).rows or range(1)).start

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for original, own_names in members.items():
            tensor = torch.cat([readers[name]() for name in sorted(own_names, key=first_row)])
            if names.original(own_names[0]).has_swapped_halves:
                tensor = tensor.roll(len(tensor) // 2, dims=0)
            if original.endswith(spec.flat_in_files):
                tensor = tensor.flatten()
            yield original, tensor
        for part, prefix in spec.parts_in_file.items():
            for name, read in _readers(context, weights, part).items():
                yield prefix + name, read()

    stream_tensors(tensors(), file, metadata.of_model(context))


def write_folder(context: Context, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write a diffusers folder. Its other parts are copied from the base model's own."""
    base = context.family.base
    spec = base.spec
    assert base.folder and isinstance(spec, FlowSpec)
    written_parts = [spec.denoiser, *spec.parts_in_file]
    for part in written_parts:
        write_json(folder / part / "config.json", config_without_paths(base.configs[part]))
        tensors = ((name, read()) for name, read in _readers(context, weights, part).items())
        stream_tensors(tensors, folder / part / "diffusion_pytorch_model.safetensors", {"format": "pt"})
    for part in [*spec.weighted_parts, *spec.tokenizers, "scheduler"]:
        source = base.folder / part
        if part in written_parts or not source.is_dir():
            continue
        (folder / part).mkdir()
        for name in component_files([file.name for file in source.iterdir() if file.is_file()], with_weights=True):
            shutil.copyfile(source / name, folder / part / name)
    index = config_without_paths(base.configs["pipeline"])
    for component in index.values():
        # A modular pipeline names the repo of each component, and would load the transformer from there.
        has_origin = isinstance(component, list) and isinstance(component[-1], dict)
        if has_origin and (folder / str(component[-1].get("subfolder"))).is_dir():
            component[-1] |= {"pretrained_model_name_or_path": None, "repo": None}
    write_json(folder / INDEXES[spec.is_modular], index)


def _readers(context: Context, weights: Mapping[str, Tensor], part: str) -> dict[str, Reader]:
    """Return, by each weight's name, a function that reads it from the base model and merges the adapter in."""
    base = context.family.base
    source = streaming.source_of(base, part)
    adapted = context.adapter.read_checkpoint(weights)
    dtype = torch.bfloat16 if base.is_full_size else torch.float32

    def reader(name: str, shape: torch.Size) -> Reader:
        def read() -> Tensor:
            weight = plain(source(name, shape), torch.float32, HOST)
            layer = f"{part}.{name}".removesuffix(".weight")
            if layer in adapted:
                weight = weight.float()
                context.adapter.merge(weight, adapted[layer])
            if weight.ndim < 2:  # norms are kept as precise as they were
                return weight
            return weight.to(dtype)

        return read

    empty = context.family.build_empty(part)
    return {name: reader(name, weight.shape) for name, weight in empty.named_parameters()}
