"""Find the weights of a transformer's parts in a file, under whichever names that file gives them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbtrain.core.families.flow import FlowSpec
from nbtrain.core.families.renaming import renamed
from nbtrain.core.families.spec import Configs
from nbtrain.models.header import Header
from nbtrain.models.packing import value_count

TRANSFORMER_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "net.")
VAE_PREFIXES = ("", "first_stage_model.", "vae.")
_TEXT_PREFIXES = ("", "model.", "language_model.", "model.language_model.", "text_model.")
_MOST_TEXT_LAYERS = 64


@dataclass(frozen=True)
class Place:
    """Where a file keeps a weight."""

    name: str
    rows: range | None = None
    """The rows that belong to the weight, if the tensor fuses several."""
    all_rows: int = 0
    """The rows of that fused tensor."""
    has_swapped_halves: bool = False

    def holds(self, header: Header, count: int) -> bool:
        """Return whether the tensor is of the size that a weight of `count` values calls for."""
        if self.rows:
            count = count // len(self.rows) * self.all_rows
        return value_count(header, self.name) == count


class WeightNames:
    """The names that the weights of one part of a model have in files."""

    def __init__(self, spec: FlowSpec, configs: Configs, part: str) -> None:
        self.spec = spec
        self.configs = configs
        self.part = part

    def find(self, header: Header, name: str) -> Place | None:
        """Return where a file keeps the weight that diffusers or transformers calls `name`, or None."""
        for place in self._candidates(header, name):
            for prefix in self._prefixes():
                if prefix + place.name in header.shapes:
                    return replace(place, name=prefix + place.name)
        return None

    def original(self, name: str) -> Place:
        """Return where the original code, and so a file for ComfyUI, keeps one of the transformer's weights."""
        layer, _, kind = name.rpartition(".")
        place = self._layers.get(layer)
        if place:
            return replace(place, name=f"{place.name}.{kind}")
        return Place(renamed(name, self.spec.other_names))

    def _prefixes(self) -> tuple[str, ...]:
        if self.part == "vae":
            return VAE_PREFIXES
        if self.part == self.spec.denoiser or self.part in self.spec.parts_in_file:
            return TRANSFORMER_PREFIXES
        return _TEXT_PREFIXES

    def _candidates(self, header: Header, name: str) -> Iterator[Place]:
        if self.part == "vae":
            yield Place(name)
            yield Place(self.spec.original_vae_name(name, self.configs))
        elif self.part in self.spec.parts_in_file:
            yield Place(self.spec.parts_in_file[self.part] + name)
            yield Place(name)
        elif self.part == self.spec.denoiser:
            yield from self._in_a_transformer(name)
        else:
            yield from map(Place, _text_names(header, name))

    def _in_a_transformer(self, name: str) -> Iterator[Place]:
        original = self.original(name)
        yield original
        yield Place(name)
        layer, _, kind = original.name.rpartition(".")
        if kind == "scale":  # ComfyUI saves a norm's as its weight
            yield Place(f"{layer}.weight")
        block, _, last = layer.rpartition(".")
        for fused, members in self.spec.fused_in_files.items():
            if last in members:
                rows = self._shapes[name.rpartition(".")[0]][0]
                start = members.index(last) * rows
                yield Place(f"{block}.{fused}.{kind}", range(start, start + rows), len(members) * rows)

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self.spec.layers(self.configs)[self.spec.denoiser]

    @functools.cached_property
    def _layers(self) -> dict[str, Place]:
        """Return the place of each linear layer in the original code, by its path in diffusers."""
        places = {}
        for original, stack in self.spec.stacks(self.configs[self.spec.denoiser]).items():
            all_rows = sum(shape[0] for shape in stack.values())
            start = 0
            for path, shape in stack.items():
                if len(stack) > 1:
                    places[path] = Place(original, range(start, start + shape[0]), all_rows)
                else:
                    places[path] = Place(original, has_swapped_halves=path in self.spec.swapped_halves)
                start += shape[0]
        return places

    def misfit(self, header: Header, name: str, shape: tuple[int, ...]) -> str | None:
        """Return, as words that follow a file's name, why it has no weight of this name and shape. None if it has."""
        place = self.find(header, name)
        if place is None:
            return f"has no {name}"
        if not place.holds(header, math.prod(shape)):
            return f"has a {place.name} of the shape {header.shapes[place.name]}, which does not fit {list(shape)}"
        return None


def _text_names(header: Header, name: str) -> Iterator[str]:
    """Yield the names that a text encoder's weight may have, without a prefix."""
    name = name.removeprefix("language_model.").removeprefix("text_model.")
    if name == "encoder.embed_tokens.weight":  # T5 shares it with a decoder that is not there
        yield "shared.weight"
        yield "token_embd.weight"
    yield name
    if "token_embd.weight" in header.shapes:  # llama.cpp's names
        is_t5 = name.startswith("encoder.")
        full_name = name if is_t5 else f"model.{name}"
        yield _llama_cpp_names(is_t5).get_name(full_name, try_suffixes=(".weight", ".bias")) or name


@functools.cache
def _llama_cpp_names(is_t5: bool) -> Any:
    import gguf

    architecture = gguf.MODEL_ARCH.T5ENCODER if is_t5 else gguf.MODEL_ARCH.QWEN3
    return gguf.get_tensor_name_map(architecture, _MOST_TEXT_LAYERS)
