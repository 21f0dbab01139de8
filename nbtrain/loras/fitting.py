"""Match each adapter of a stored LoRA to a layer of a model."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.files import GIB
from nbtrain.core.practice import has_practice_model, practice_model
from nbtrain.core.text import counted
from nbtrain.loras import lycoris
from nbtrain.loras.lycoris import Factors
from nbtrain.loras.matrices import Adapters, Matrices
from nbtrain.loras.stored import StoredAdapter, StoredLora, read_stored
from nbtrain.models.base import Base, LoraShape
from nbtrain.models.describe import describe_folder

# Names are compared flat, with underscores for dots, since kohya's layout has them so.
# These prefixes say which part a name belongs to:
# "lora_te2_" or "text_encoder_2_"
_SECOND_ENCODER_PREFIX = re.compile(r"lora_te2_|text_encoder_2_")
# "lora_te_", "lora_te1_", "text_encoder_", or no prefix before a path that only CLIP has
_ENCODER_PREFIX = re.compile(r"lora_te1?_|text_encoder_|(?=text_model_|encoder_layers_)")
# "lora_unet_", "lycoris_", "transformer_", "diffusion_model_" and the like. "transformer_blocks" is part of the path.
_DENOISER_PREFIX = re.compile(
    r"^(?:(?:lora|lycoris)_(?:unet_|transformer_(?!blocks))?|unet_|transformer_(?!blocks)|(?:model_)?diffusion_model_)"
)
# An attention projection under the UNet's name for it: "to_q" in "self_attn_to_q".
_UNET_PROJECTION = re.compile(r"to_(q|k|v|out)$")
# An output projection that lacks the index of its linear layer: "attn1_to_out", for "attn1_to_out_0".
_OUTPUT_WITHOUT_INDEX = re.compile(r"(attn\d_to_out)$")
# A layer of T5: "encoder.block.0" or "encoder_block_0".
_T5_LAYER = re.compile(r"encoder[._]block[._]\d")
_MOST_EXPANDED_BYTES = 2 * GIB


@dataclass(frozen=True)
class _Target:
    """The model's layers that one name in a file stands for."""

    layers: tuple[str, ...]
    """Several if the original code fuses them into one, such as q, k and v."""
    has_swapped_halves: bool = False
    """Whether the original code has the two halves of the outputs in the other order."""


@dataclass(frozen=True)
class _Match:
    """Where the file has the adapter of one layer."""

    adapter: StoredAdapter
    shape: LoraShape
    weight_shape: tuple[int, ...]
    rows: np.ndarray
    """The rows of the stored up matrix that belong to this layer."""


class _MismatchError(Exception):
    """The LoRA is for another model. The text is a clause about the model, such as "which has no layer x"."""


class FittedLora:
    """A stored LoRA whose adapters are matched to the layers of a model. `open_lora` makes one."""

    def __init__(self, stored: StoredLora, base: Base) -> None:
        self.stored = stored
        self.base = base
        self.layers = base.layers
        self.notes = list(stored.notes)
        self._matches: dict[str, _Match] = {}

        targets = self._targets_by_flat_name()
        t5_count = 0
        for adapter in stored.adapters:
            if _T5_LAYER.search(adapter.stem):
                t5_count += 1
                continue
            target = targets.get(self._flat_name(adapter.stem))
            if target is None:
                raise _MismatchError(f"which has no layer {adapter.stem}")
            self._match(adapter, target)
        if not self._matches:
            raise _MismatchError("none of whose layers it adapts")
        if t5_count:
            self.notes.append(f"{stored.path.name} also adapts {counted(t5_count, 'layer')} of T5, which is not used.")

    @property
    def shapes(self) -> dict[str, LoraShape]:
        """Return the rank and alpha of each adapted layer, by its name."""
        return {name: match.shape for name, match in self._matches.items()}

    @property
    def is_dora(self) -> bool:
        """Return whether any adapter has a DoRA's magnitude vector."""
        return any(match.shape.dora for match in self._matches.values())

    def names_of(self, kind: str) -> list[str]:
        """Return the layers that have an adapter of this kind. LyCORIS can mix kinds in one file."""
        return [name for name, match in self._matches.items() if match.shape.kind == kind]

    def factors(self, name: str) -> Factors:
        """Read one layer's LoKr or LoHa from the file."""
        return lycoris.read_factors(self._matches[name].adapter, self._matches[name].rows)

    def is_fused(self, name: str) -> bool:
        """Return whether a layer has only some rows of its adapter, or has them in another order."""
        match = self._matches[name]
        return not np.array_equal(match.rows, np.arange(lycoris.sizes(match.adapter)[0]))

    def matrices(self, name: str) -> Matrices:
        """Read one layer's adapter from the file, as a LoRA."""
        match = self._matches[name]
        if match.shape.kind != "lora":
            return self.factors(name).as_lora(match.weight_shape)
        adapter = match.adapter
        rank = match.shape.rank
        down = adapter.read("down")
        if "mid" in adapter.keys:  # LyCORIS can split a convolution into three
            down = np.einsum("rshw,si->rihw", adapter.read("mid"), down[..., 0, 0])
        magnitude = None
        if match.shape.dora:
            magnitude = adapter.read("magnitude").ravel()[match.rows]
        up = adapter.read("up").reshape(-1, rank)[match.rows]
        return Matrices(down.reshape(rank, *match.weight_shape[1:]), up, match.shape.alpha, magnitude)

    def adapters(self) -> Adapters:
        """Read every layer's adapter from the file, as a LoRA."""
        expanded = [match.weight_shape for match in self._matches.values() if match.shape.kind != "lora"]
        size = 8 * sum(map(math.prod, expanded))
        if size > _MOST_EXPANDED_BYTES:
            raise UserError(
                f"As a LoRA, {self.stored.path.name} would take {size / GIB:.0f} GiB, over the limit of"
                f" {_MOST_EXPANDED_BYTES / GIB:.0f}. Use it as it is: it can be sampled and stacked.",
                code="over_the_limit",
            )
        return {name: self.matrices(name) for name in self._matches}

    def _targets_by_flat_name(self) -> dict[str, _Target]:
        """Return what a file may adapt, under diffusers' names and under those of the model's original code."""
        spec = self.base.spec
        targets = {_flat(name): _Target((name,)) for name in self.layers}
        for original, paths in spec.original_layers(self.base.configs).items():
            layers = tuple(f"{spec.denoiser}.{path}" for path in paths)
            target = _Target(layers, has_swapped_halves=paths[0] in spec.swapped_halves)
            targets.setdefault(_flat(f"{spec.denoiser}.{original}"), target)
        return targets

    def _flat_name(self, stem: str) -> str:
        """Turn any trainer's name for a layer into its part and its path, with underscores for dots."""
        name = _flat(stem).replace("base_model_model_", "").replace("_processor_", "_")
        for part, pattern in (("text_encoder_2", _SECOND_ENCODER_PREFIX), ("text_encoder", _ENCODER_PREFIX)):
            prefix = pattern.match(name)
            if prefix:
                path = name[prefix.end() :].removeprefix("text_model_")
                # diffusers' first layout gave CLIP's layers the UNet's names.
                return part + "_" + _UNET_PROJECTION.sub(r"\1_proj", path)
        path = _DENOISER_PREFIX.sub("", name).removeprefix("text_model_")
        return self.base.spec.denoiser + "_" + _OUTPUT_WITHOUT_INDEX.sub(r"\1_0", path)

    def _match(self, adapter: StoredAdapter, target: _Target) -> None:
        """Check an adapter's shapes against its target, and note which of its rows belong to each layer."""
        weight_shapes = [self.layers[name] for name in target.layers]
        first_name = target.layers[0]
        first_shape = weight_shapes[0]
        outputs, inputs = _sizes(adapter)
        outputs_fit = outputs == sum(shape[0] for shape in weight_shapes)
        # A 1x1 convolution and a linear layer are the same thing, and tools store either for either.
        inputs_fit = math.prod(inputs) == math.prod(first_shape[1:])
        if adapter.kind == "lora" and inputs[0] != first_shape[1]:
            inputs_fit = False
        if not (outputs_fit and inputs_fit):
            raise _MismatchError(f"whose {first_name} is {list(first_shape)}, and not {[outputs, *inputs]}")
        is_dora = "magnitude" in adapter.keys
        if is_dora and not _scales_rows(adapter, outputs):
            raise UserError(
                f"{adapter.file} is a DoRA that scales its layers' columns, and nbtrain's scale rows. Merge it into its"
                " base with the tool that made it, and give that as model.",
                code="dora_scales_columns",
            )

        part, _, path = first_name.partition(".")
        if adapter.kind == "lora":
            shape = LoraShape(adapter.shape("down")[0], self.stored.alpha(adapter, part, path), is_dora)
        else:
            shape = lycoris.shape_of(adapter)
        rows = np.arange(outputs)
        if target.has_swapped_halves:
            rows = np.roll(rows, outputs // 2)
        start = 0
        for name, weight_shape in zip(target.layers, weight_shapes, strict=True):
            if name in self._matches:
                raise UserError(f"{adapter.file} adapts {name} twice, under two names. Save it in one layout.")
            end = start + weight_shape[0]
            self._matches[name] = _Match(adapter, shape, weight_shape, rows[start:end])
            start = end


def open_lora(path: Path, base: Base | None) -> FittedLora:
    """Open a LoRA and match it to `base`. Without a `base`, match it to the first preset that it fits.

    Raise `UserError` if it does not fit, naming the preset that it is for if there is one.
    """
    stored = read_stored(path)
    if base is None:
        preset = _fit_to_a_preset(stored)
        if preset is None:
            raise UserError(f"{path} fits none of {', '.join(FAMILIES)}. Give the model that it was made for as model.")
        _, fitted = preset
        return fitted

    try:
        return FittedLora(stored, base)
    except _MismatchError as error:
        mismatch = str(error)
    preset = _fit_to_a_preset(stored)
    if preset is None:
        raise UserError(
            f"{path} does not fit this {base.family} model, {mismatch}. Give the model that it was made for.",
            code="lora_does_not_fit",
        )
    name, _ = preset
    raise UserError(
        f'{path} is a LoRA for {name}, and does not fit this model. Use model = "{name}", or one like it.',
        code="lora_of_other_family",
    )


def _fit_to_a_preset(stored: StoredLora) -> tuple[str, FittedLora] | None:
    """Return the name of the first preset that the LoRA fits, and the LoRA fitted to it."""
    # A LoRA of a few layers may fit several presets, so the one that its metadata names is tried first.
    named = stored.metadata.get("ss_base_model_version", "")
    specs = sorted(
        FAMILIES.values(), key=lambda spec: not named.startswith(spec.lora_metadata["ss_base_model_version"])
    )
    presets = {spec.name: Base(spec.name, spec.configs) for spec in specs}
    if has_practice_model():
        presets["practice"] = describe_folder(practice_model(), "practice")
    for name, base in presets.items():
        try:
            return name, FittedLora(stored, base)
        except _MismatchError:
            continue
    return None


def _sizes(adapter: StoredAdapter) -> tuple[int, list[int]]:
    """Return the number of outputs of the layer that an adapter is for, and the sizes of its inputs."""
    if adapter.kind != "lora":
        outputs, columns = lycoris.sizes(adapter)
        return outputs, [columns]
    inputs = list(adapter.shape("down")[1:])
    if "mid" in adapter.keys:
        inputs[1:] = adapter.shape("mid")[2:]
    return adapter.shape("up")[0], inputs


def _scales_rows(adapter: StoredAdapter, outputs: int) -> bool:
    """Return whether a DoRA has a magnitude for each output. peft's always has; LyCORIS' may have one per input."""
    shape = adapter.shape("magnitude")
    if math.prod(shape) != outputs:
        return False
    is_from_peft = "magnitude" in adapter.keys["magnitude"]
    return is_from_peft or shape[:1] == (outputs,)


def _flat(name: str) -> str:
    return name.replace(".", "_")
