"""Every family and preset, and how to tell which one a model is of."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from nbtrain.core.errors import UserError
from nbtrain.core.families.anima import ANIMA
from nbtrain.core.families.flux import FLUX1, KLEIN
from nbtrain.core.families.krea2 import KREA2
from nbtrain.core.families.spec import Config, FamilySpec
from nbtrain.core.families.stable_diffusion import SD15, SD21, SDXL, ZERO_TERMINAL_SNR
from nbtrain.core.families.z_image import Z_IMAGE


@dataclass(frozen=True)
class Preset:
    spec: FamilySpec
    repo: str
    file: str | None = None
    scheduler: Config = field(default_factory=dict)
    """What holds, whatever the model's files say."""


FAMILIES: dict[str, FamilySpec] = {spec.name: spec for spec in (SD15, SD21, SDXL, KLEIN, FLUX1, Z_IMAGE, ANIMA, KREA2)}
DERIVATIVES = {
    "illustrious": Preset(SDXL, "OnomaAIResearch/Illustrious-xl-early-release-v0", "Illustrious-XL-v0.1.safetensors"),
    "pony": Preset(SDXL, "hollowstrawberry/67AB2F"),
    "noobai": Preset(SDXL, "Laxhar/noobai-XL-1.1", "NoobAI-XL-v1.1.safetensors"),
    "noobai-vpred": Preset(
        SDXL,
        "Laxhar/noobai-XL-Vpred-1.0",
        "NoobAI-XL-Vpred-v1.0.safetensors",
        {"prediction_type": "v_prediction", **ZERO_TERMINAL_SNR},
    ),
}
HUB_PRESETS = {name: Preset(spec, spec.repo) for name, spec in FAMILIES.items()} | DERIVATIVES
PRESETS = ("practice", *HUB_PRESETS)
ARCHITECTURES = ("practice", *FAMILIES)
"""The presets that differ in shape."""


def preset_of(model: str) -> Preset | None:
    """Return the preset that has this name or this Hub id."""
    if model in HUB_PRESETS:
        return HUB_PRESETS[model]
    for preset in HUB_PRESETS.values():
        if model in (preset.repo, f"{preset.repo}/{preset.file}"):
            return preset
    return None


def families_of_pipeline(pipeline: str) -> list[FamilySpec]:
    return [spec for spec in FAMILIES.values() if pipeline in (spec.pipeline, spec.source_pipeline)]


def family_of_file(tensor_names: list[str]) -> FamilySpec | None:
    """The family of a single file, from where it keeps its text encoders."""
    for spec in FAMILIES.values():
        prefixes = spec.text_prefixes.values()
        if prefixes and all(any(name.startswith(prefix) for name in tensor_names) for prefix in prefixes):
            return spec
    return None


def transformer_of_file(tensor_names: list[str]) -> FamilySpec | None:
    """For a family that nbtrain does not read from single files. Most of its layers have to be there."""
    stems = {re.sub(r"^(net|(model\.)?diffusion_model)\.|\.weight$", "", name) for name in tensor_names}
    for spec in FAMILIES.values():
        layers = {} if spec.text_prefixes else spec.original_layers(spec.configs)
        if len(stems & layers.keys()) > len(layers) / 2:
            return spec
    return None


def turbo_of(family: str) -> str:
    if turbo := FAMILIES[family].turbo:
        return turbo.repo
    others = ", ".join(name for name, spec in FAMILIES.items() if spec.turbo)
    raise UserError(f"Only {others} have a Turbo model to draw on, and this is {family}. Leave turbo out.")
