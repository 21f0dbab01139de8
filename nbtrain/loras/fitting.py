"""`FittedLora`: a stored LoRA, with each of its adapters matched to a layer of a model."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.practice import has_practice_model, practice_model
from nbtrain.core.text import counted
from nbtrain.loras.matrices import Adapters, Matrices
from nbtrain.loras.shapes import part_of
from nbtrain.loras.stored import Pair, Stored, read_stored
from nbtrain.models.base import Base, LoraShape
from nbtrain.models.describe import describe_folder

# Names are compared with underscores for dots, as kohya's layout has them.
_PARTS = {
    "text_encoder_2": r"lora_te2_|text_encoder_2_",
    "text_encoder": r"lora_te1?_|text_encoder_|(?=text_model_|encoder_layers_)",
    "": r"(?:lora|lycoris)_(?:unet_|transformer_(?!blocks))?|unet_|transformer_(?!blocks)|(?:model_)?diffusion_model_|",
}
_T5 = re.compile(r"encoder[._]block[._]\d")


@dataclass(frozen=True)
class _Place:
    pair: Pair
    shape: LoraShape
    weight: tuple[int, ...]
    rows: np.ndarray
    """This layer's, among those of the stored up matrix."""


class _Misfit(Exception):
    pass


class FittedLora:
    def __init__(self, stored: Stored, base: Base) -> None:
        self.stored, self.base, self.layers = stored, base, base.layers
        self.notes = list(stored.notes)
        if of_t5 := [pair for pair in stored.pairs if _T5.search(pair.stem)]:
            self.notes.append(
                f"{stored.path.name} also adapts {counted(len(of_t5), 'layer')} of T5, which is not used."
            )
        known = {_flat(name): ((name,), False) for name in self.layers}
        denoiser = base.spec.denoiser
        for original, paths in base.spec.original_layers(base.configs).items():
            is_swapped = paths[0] in base.spec.swapped_halves
            known.setdefault(_flat(f"{denoiser}.{original}"), (tuple(f"{denoiser}.{one}" for one in paths), is_swapped))  # type: ignore[arg-type]
        self._places: dict[str, _Place] = {}
        for pair in stored.pairs:
            if not _T5.search(pair.stem):
                if (name := self._flat_name(pair.stem)) not in known:
                    raise _Misfit(f"which has no layer {pair.stem}")
                self._place(pair, *known[name])
        if not self._places:
            raise _Misfit("none of whose layers it adapts")

    @property
    def shapes(self) -> dict[str, LoraShape]:
        return {name: place.shape for name, place in self._places.items()}

    @property
    def is_dora(self) -> bool:
        return any(place.shape.dora for place in self._places.values())

    def matrices(self, name: str) -> Matrices:
        place = self._places[name]
        pair, rank = place.pair, place.shape.rank
        down = pair.read("down")
        if "mid" in pair.keys:  # LyCORIS can split a convolution into three
            down = np.einsum("rshw,si->rihw", pair.read("mid"), down[..., 0, 0])
        lengths = pair.read("lengths").ravel()[place.rows] if place.shape.dora else None
        up = pair.read("up").reshape(-1, rank)[place.rows]
        return Matrices(down.reshape(rank, *place.weight[1:]), up, place.shape.alpha, lengths)

    def adapters(self) -> Adapters:
        return {name: self.matrices(name) for name in self._places}

    def _flat_name(self, stem: str) -> str:
        name = _flat(stem).replace("base_model_model_", "").replace("_processor_", "_")
        part, prefix = next((part, found) for part, start in _PARTS.items() if (found := re.match(start, name)))
        path = name[prefix.end() :].removeprefix("text_model_")
        if part:  # diffusers' first layout gave CLIP's layers the UNet's names
            return part + "_" + re.sub(r"to_(q|k|v|out)$", r"\1_proj", path)
        return self.base.spec.denoiser + "_" + re.sub(r"(attn\d_to_out)$", r"\1_0", path)

    def _place(self, pair: Pair, names: tuple[str, ...], is_swapped: bool) -> None:
        (rank, *inputs), outputs = pair.shape("down"), pair.shape("up")[0]
        inputs[1:] = pair.shape("mid")[2:] if "mid" in pair.keys else inputs[1:]
        weights = [self.layers[name] for name in names]
        # A 1x1 convolution and a linear layer are the same thing, and tools store either for either.
        if (outputs, inputs[0], math.prod(inputs)) != (
            sum(one[0] for one in weights),
            weights[0][1],
            math.prod(weights[0][1:]),
        ):
            raise _Misfit(f"whose {names[0]} is {list(weights[0])}, and not {[outputs, *inputs]}")
        if "lengths" in pair.keys and not _are_of_rows(pair, outputs):
            raise UserError(
                f"{pair.file} is a DoRA that scales its layers' columns, and nbtrain's scale rows. Merge it into its"
                " base with the tool that made it, and give that as model."
            )
        alpha = self.stored.alpha(pair, part_of(names[0]), names[0].partition(".")[2])
        rows = np.roll(np.arange(outputs), outputs // 2 * is_swapped)
        for name, weight in zip(names, weights, strict=True):
            if name in self._places:
                raise UserError(f"{pair.file} adapts {name} twice, under two names. Save it in one layout.")
            self._places[name] = _Place(pair, LoraShape(rank, alpha, "lengths" in pair.keys), weight, rows[: weight[0]])
            rows = rows[weight[0] :]


def open_lora(path: Path, base: Base | None) -> FittedLora:
    """Without a `base`, it is fitted to the preset that it is for."""
    stored, misfit = read_stored(path), ""
    if base:
        try:
            return FittedLora(stored, base)
        except _Misfit as error:
            misfit = str(error)
    for name, preset in _presets(stored).items():
        with suppress(_Misfit):
            fitted = FittedLora(stored, preset)
            if base:
                raise UserError(
                    f'{path} is a LoRA for {name}, and does not fit this model. Use model = "{name}", or one like it.'
                )
            return fitted
    if base:
        raise UserError(f"{path} does not fit this {base.family} model, {misfit}. Give the model that it was made for.")
    raise UserError(f"{path} fits none of {', '.join(FAMILIES)}. Give the model that it was made for as model.")


def _presets(stored: Stored) -> dict[str, Base]:
    """A few layers may fit several, so the one that the file names comes first."""
    named = stored.metadata.get("ss_base_model_version", "")
    specs = sorted(
        FAMILIES.values(), key=lambda spec: not named.startswith(spec.lora_metadata["ss_base_model_version"])
    )
    practice = {"practice": describe_folder(practice_model(), "practice")} if has_practice_model() else {}
    return {spec.name: Base(spec.name, spec.configs) for spec in specs} | practice


def _are_of_rows(pair: Pair, outputs: int) -> bool:
    shape = pair.shape("lengths")
    return math.prod(shape) == outputs and ("magnitude" in pair.keys["lengths"] or shape[:1] == (outputs,))


def _flat(name: str) -> str:
    return name.replace(".", "_")
