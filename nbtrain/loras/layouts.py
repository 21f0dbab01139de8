"""Name and shape a LoRA's tensors for each file layout: kohya, diffusers and peft."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, Literal

import numpy as np

from nbtrain.core.errors import UserError
from nbtrain.loras.matrices import Adapters, Matrices
from nbtrain.loras.shapes import part_of
from nbtrain.loras.stored import PEFT_METADATA
from nbtrain.models.base import Base

LoraLayout = Literal["kohya", "diffusers", "peft"]
Arrays = dict[str, np.ndarray]


def in_kohyas(adapters: Adapters, base: Base) -> Arrays:
    """Return a LoRA's tensors in kohya's layout, which ComfyUI and A1111 read."""
    spec = base.spec
    layers = base.layers
    arrays: Arrays = {}
    for stem, names in _kohya_layers(adapters, base).items():
        if len(names) == 1:
            adapter = adapters[names[0]]
        else:
            adapter = _fuse([(adapters.get(name), layers[name][0]) for name in names])
        row_shift = 0
        if names[0].partition(".")[2] in spec.swapped_halves:
            row_shift = len(adapter.up) // 2

        part, _, path = stem.partition(".")
        key = f"{spec.kohya_prefixes[part]}_{path.replace('.', '_')}"
        arrays[f"{key}.lora_down.weight"] = adapter.down
        arrays[f"{key}.lora_up.weight"] = np.roll(_up_as_stored(adapter), row_shift, axis=0)
        arrays[f"{key}.alpha"] = np.array(adapter.alpha, np.float32)
        if adapter.lengths is not None:
            arrays[f"{key}.dora_scale"] = np.roll(_dora_scale(adapter), row_shift, axis=0)
    return arrays


def names_for_uis(names: Collection[str], base: Base) -> dict[str, str]:
    """Return what each of these layers is called in a file for ComfyUI and A1111, without fusing any."""
    spec = base.spec
    if spec.lora_layout == "peft":
        return {name: name for name in names}
    if spec.lora_layout == "original":
        originals = spec.original_layers(base.configs).items()
        return {f"{spec.denoiser}.{path}": f"diffusion_model.{original}" for original, [path] in originals}
    stems = {}
    for stem, [name] in _kohya_layers(names, base).items():
        part, _, path = stem.partition(".")
        stems[name] = f"{spec.kohya_prefixes[part]}_{path.replace('.', '_')}"
    return stems


def _kohya_layers(adapters: Collection[str], base: Base) -> dict[str, tuple[str, ...]]:
    """Return each adapted layer as kohya knows it, with the one or more layers that diffusers has for it."""
    spec = base.spec
    if not spec.kohya_has_original_names:
        return {name: (name,) for name in adapters}
    layers: dict[str, tuple[str, ...]] = {name: (name,) for name in adapters if part_of(name) != spec.denoiser}
    for original, paths in spec.original_layers(base.configs).items():
        names = tuple(f"{spec.denoiser}.{path}" for path in paths)
        if any(name in adapters for name in names):
            layers[f"{spec.denoiser}.{original}"] = names
    return layers


def kohya_caveats(names: Collection[str]) -> list[str]:
    """Return the warnings that apply when a LoRA of these layers is saved in kohya's layout."""
    text_encoders = {part_of(name) for name in names if name.startswith("text_encoder")}
    with_out_proj = {part_of(name) for name in names if name.endswith(".out_proj")}
    if text_encoders <= with_out_proj:
        return []
    return [
        "diffusers misreads a kohya file whose text encoder has no out_proj layers, as this one's. For diffusers, use"
        ' nbtrain.Lora(file).convert("diffusers").'
    ]


def in_diffusers(adapters: Adapters, lengths_for_uis: bool = False) -> tuple[Arrays, dict[str, str]]:
    """Return a LoRA's tensors in diffusers' layout, and the metadata that has to go with them.

    This layout has no place for alpha that every program reads, so alpha is folded into the up matrices.
    `lengths_for_uis` stores a DoRA's magnitudes as `dora_scale`, for ComfyUI, and not under peft's name.
    """
    folded = {name: adapter.with_alpha(adapter.rank) for name, adapter in adapters.items()}
    arrays: Arrays = {}
    config: dict[str, Any] = {}
    for part, of_part in by_part(folded).items():
        arrays |= in_pefts(of_part, part, lengths_for_uis)
        config |= {f"{part}.{name}": value for name, value in peft_config(of_part).items()}

    metadata = {}
    ranks = {adapter.rank for adapter in adapters.values()}
    # Without a config, diffusers gives every layer the first one's rank as its alpha.
    if len(ranks) > 1:
        metadata[PEFT_METADATA] = json.dumps(config, sort_keys=True)
    return arrays, metadata


def with_original_names(arrays: Arrays, base: Base) -> Arrays:
    """Rename the tensors of `in_diffusers` to the names of the model's original code, which must fuse no layers."""
    original_names = {}
    for original, [path] in base.spec.original_layers(base.configs).items():
        original_names[f"{base.spec.denoiser}.{path}"] = f"diffusion_model.{original}"
    renamed = {}
    for key, array in arrays.items():
        layer = key.removesuffix(".lora_A.weight").removesuffix(".lora_B.weight").removesuffix(".dora_scale")
        renamed[original_names[layer] + key.removeprefix(layer)] = array
    return renamed


def in_pefts(of_part: Adapters, prefix: str, lengths_for_uis: bool = False) -> Arrays:
    """Return the tensors of one part's adapters, as `by_part` gives them, under peft's names after `prefix`."""
    arrays: Arrays = {}
    for path, adapter in of_part.items():
        key = f"{prefix}.{path}"
        arrays[f"{key}.lora_A.weight"] = adapter.down
        arrays[f"{key}.lora_B.weight"] = _up_as_stored(adapter)
        if adapter.lengths is None:
            continue
        if lengths_for_uis:
            arrays[f"{key}.dora_scale"] = _dora_scale(adapter)
        elif adapter.is_convolution:
            arrays[f"{key}.lora_magnitude_vector.weight"] = adapter.lengths.reshape(1, -1, 1, 1)
        else:
            arrays[f"{key}.lora_magnitude_vector.weight"] = adapter.lengths
    return arrays


def by_part(adapters: Adapters) -> dict[str, Adapters]:
    """Group adapters by part, and within a part by path. A text encoder's paths begin with `text_model.`."""
    parts: dict[str, Adapters] = defaultdict(dict)
    for name, adapter in adapters.items():
        part, _, path = name.partition(".")
        if part.startswith("text_encoder"):
            path = f"text_model.{path}"
        parts[part][path] = adapter
    return parts


def peft_config(of_part: Adapters) -> dict[str, Any]:
    """Return the content of peft's adapter_config.json for one part's adapters."""
    usual = Counter(one.shape for one in of_part.values()).most_common(1)[0][0]
    # peft matches the ends of paths, so these work whether or not the model has a text_model module.
    ends = {path.removeprefix("text_model."): one for path, one in of_part.items()}
    return {
        "peft_type": "LORA",
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "use_dora": usual.dora,
        "target_modules": sorted(ends),
        "rank_pattern": {path: one.rank for path, one in ends.items() if one.rank != usual.rank},
        "alpha_pattern": {path: one.alpha for path, one in ends.items() if one.alpha != usual.alpha},
    }


def _fuse(members: list[tuple[Matrices | None, int]]) -> Matrices:
    """Return one adapter for a fused layer, given the adapter, if any, and the row count of each layer in it."""
    present = [adapter for adapter, _ in members if adapter]
    if any(adapter.lengths is not None for adapter in present):
        raise UserError("kohya's layout joins layers that this DoRA keeps apart. Choose the diffusers layout.")

    # Adapters that were split from a fused one share their down matrix, and keep their rank. For any others the ranks
    # add up, and the up matrix is block-diagonal.
    first = present[0]
    shares_down = all(adapter.alpha == first.alpha and np.array_equal(adapter.down, first.down) for adapter in present)
    if shares_down:
        down = first.down
        alpha = first.alpha
    else:
        down = np.concatenate([adapter.down for adapter in present])
        alpha = len(down)

    up = np.zeros((sum(rows for _, rows in members), len(down)), np.float32)
    row = 0
    column = 0
    for adapter, rows in members:
        if adapter and shares_down:
            up[row : row + rows] = adapter.up
        elif adapter:
            up[row : row + rows, column : column + adapter.rank] = adapter.with_alpha(adapter.rank).up
            column += adapter.rank
        row += rows
    return Matrices(down, up, alpha)


def _up_as_stored(adapter: Matrices) -> np.ndarray:
    """Return the up matrix. Files hold that of a convolution as a 1x1 convolution."""
    if adapter.is_convolution:
        return adapter.up[..., None, None]
    return adapter.up


def _dora_scale(adapter: Matrices) -> np.ndarray:
    """Return a DoRA's magnitudes, shaped to broadcast over the rows of the layer's weight."""
    assert adapter.lengths is not None
    if adapter.is_convolution:
        return adapter.lengths.reshape(-1, 1, 1, 1)
    return adapter.lengths.reshape(-1, 1)
