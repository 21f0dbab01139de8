"""A LoRA's tensors under the names of each layout."""

from __future__ import annotations

import json
import re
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
    spec, layers = base.spec, base.layers
    stacks: dict[str, tuple[str, ...]] = {name: (name,) for name in adapters}
    if spec.kohya_has_original_names:
        stacks = {name: stack for name, stack in stacks.items() if not name.startswith(f"{spec.denoiser}.")}
        for original, paths in spec.original_layers(base.configs).items():
            names = tuple(f"{spec.denoiser}.{path}" for path in paths)
            stacks |= {f"{spec.denoiser}.{original}": names} if any(name in adapters for name in names) else {}
    arrays: Arrays = {}
    for stem, names in stacks.items():
        part, _, path = stem.partition(".")
        one = (
            adapters[names[0]]
            if len(names) == 1
            else _stacked([(adapters.get(name), layers[name][0]) for name in names])
        )
        swapped = len(one.up) // 2 * (names[0].partition(".")[2] in spec.swapped_halves)
        key = f"{spec.kohya_prefixes[part]}_{path.replace('.', '_')}"
        arrays |= {f"{key}.lora_down.weight": one.down, f"{key}.lora_up.weight": np.roll(_up(one), swapped, 0)}
        arrays[f"{key}.alpha"] = np.array(one.alpha, np.float32)
        if one.lengths is not None:
            arrays[f"{key}.dora_scale"] = np.roll(_as_column(one), swapped, 0)
    return arrays


def kohya_caveats(names: Collection[str]) -> list[str]:
    """For a LoRA of these layers in kohya's layout."""
    parts = {part_of(name) for name in names if name.startswith("text_encoder")}
    if parts <= {part_of(name) for name in names if name.endswith(".out_proj")}:
        return []
    return [
        "diffusers misreads a kohya file whose text encoder has no out_proj layers, as this one's. For diffusers, use"
        ' nbtrain.Lora(file).convert("diffusers").'
    ]


def in_diffusers(adapters: Adapters, lengths_for_uis: bool = False) -> tuple[Arrays, dict[str, str]]:
    """With its metadata. This layout has no place for alpha that every program reads, so that is folded in."""
    folded = {name: one.with_alpha(one.rank) for name, one in adapters.items()}
    arrays, configs = Arrays(), dict[str, Any]()
    for part, own in by_part(folded).items():
        arrays |= in_pefts(own, part, lengths_for_uis)
        configs |= {f"{part}.{name}": value for name, value in peft_config(own).items()}
    # Without being told, diffusers gives every layer the first one's rank as its alpha.
    is_mixed = len({one.rank for one in adapters.values()}) > 1
    return arrays, {PEFT_METADATA: json.dumps(configs, sort_keys=True)} if is_mixed else {}


def with_original_names(arrays: Arrays, base: Base) -> Arrays:
    """`in_diffusers`' arrays, for a family whose original code joins no layers."""
    stacks = base.spec.original_layers(base.configs).items()
    names = {f"{base.spec.denoiser}.{path}": f"diffusion_model.{original}" for original, [path] in stacks}
    keys = {key: re.split(r"(?=\.(?:lora_[AB]\.weight|dora_scale)$)", key) for key in arrays}
    return {names[layer] + ending: arrays[key] for key, (layer, ending) in keys.items()}


def in_pefts(of_part: Adapters, prefix: str, lengths_for_uis: bool = False) -> Arrays:
    """`of_part` is one of `by_part`'s."""
    arrays: Arrays = {}
    for path, one in of_part.items():
        arrays |= {f"{prefix}.{path}.lora_A.weight": one.down, f"{prefix}.{path}.lora_B.weight": _up(one)}
        if one.lengths is not None and lengths_for_uis:
            arrays[f"{prefix}.{path}.dora_scale"] = _as_column(one)
        elif one.lengths is not None:
            lengths = one.lengths.reshape(1, -1, 1, 1) if one.down.ndim == 4 else one.lengths
            arrays[f"{prefix}.{path}.lora_magnitude_vector.weight"] = lengths
    return arrays


def by_part(adapters: Adapters) -> dict[str, Adapters]:
    """Each part's, by their paths."""
    parts: dict[str, Adapters] = defaultdict(dict)
    for name, one in adapters.items():
        part, _, path = name.partition(".")
        parts[part][f"text_model.{path}" if part.startswith("text_encoder") else path] = one
    return parts


def peft_config(of_part: Adapters) -> dict[str, Any]:
    usual = Counter(one.shape for one in of_part.values()).most_common(1)[0][0]
    # peft matches the ends of paths, which suits transformers with and without the level.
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


def _stacked(members: list[tuple[Matrices | None, int]]) -> Matrices:
    """One adapter for a layer that holds several layers' rows. Each comes with the number of its rows."""
    present = [one for one, _ in members if one]
    first = present[0]
    if any(one.lengths is not None for one in present):
        raise UserError("kohya's layout joins layers that this DoRA keeps apart. Choose the diffusers layout.")
    is_shared = all(one.alpha == first.alpha and np.array_equal(one.down, first.down) for one in present)
    down = first.down if is_shared else np.concatenate([one.down for one in present])
    up, row, column = np.zeros((sum(rows for _, rows in members), len(down)), np.float32), 0, 0
    for one, rows in members:
        if one:
            up[row : row + rows, column : column + one.rank] = one.up if is_shared else one.with_alpha(one.rank).up
            column += 0 if is_shared else one.rank
        row += rows
    return Matrices(down, up, first.alpha if is_shared else len(down))


def _up(one: Matrices) -> np.ndarray:
    return one.up[..., None, None] if one.down.ndim == 4 else one.up


def _as_column(one: Matrices) -> np.ndarray:
    assert one.lengths is not None
    return one.lengths.reshape(-1, *[1] * (one.down.ndim - 1))
