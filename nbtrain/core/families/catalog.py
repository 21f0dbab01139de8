"""The list of all families and presets, and functions that tell which one a model belongs to."""

from __future__ import annotations

from dataclasses import dataclass, field

from nbtrain.core.errors import UserError
from nbtrain.core.families.anima import ANIMA
from nbtrain.core.families.flux import FLUX1, KLEIN, KLEIN_9B
from nbtrain.core.families.flux3 import FLUX3
from nbtrain.core.families.krea2 import KREA2
from nbtrain.core.families.qwen_image import QWEN_IMAGE
from nbtrain.core.families.spec import Config, FamilySpec
from nbtrain.core.families.stable_diffusion import SD15, SD21, SDXL, ZERO_TERMINAL_SNR
from nbtrain.core.families.z_image import Z_IMAGE


@dataclass(frozen=True)
class Preset:
    """A short name's model: its family, its Hub repo and, if it is a single file, that file's name."""

    spec: FamilySpec
    repo: str
    file: str | None = None
    scheduler: Config = field(default_factory=dict)
    """Scheduler settings that overrule those in the model's files."""


_SPECS = (SD15, SD21, SDXL, QWEN_IMAGE, Z_IMAGE, KREA2, FLUX3, KLEIN, KLEIN_9B, FLUX1, ANIMA)
FAMILIES: dict[str, FamilySpec] = {spec.name: spec for spec in _SPECS}
TURBO_PRESETS = {
    f"{spec.name}-turbo": Preset(spec, spec.turbo.repo) for spec in _SPECS if spec.turbo and spec.turbo.training_adapter
}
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
HUB_PRESETS = {name: Preset(spec, spec.repo) for name, spec in FAMILIES.items()} | TURBO_PRESETS | DERIVATIVES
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
    """Return the families whose models use the diffusers pipeline class of this name."""
    return [
        spec for spec in FAMILIES.values() if pipeline in (spec.pipeline, spec.source_pipeline, *spec.other_pipelines)
    ]


def family_of_file(tensor_names: list[str]) -> FamilySpec | None:
    """Return the family of a single file, judged by where it keeps its text encoders, or None."""

    def has_part(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in tensor_names)

    for spec in FAMILIES.values():
        if spec.text_prefixes and all(has_part(prefix) for prefix in spec.text_prefixes.values()):
            return spec
    return None


def turbo_of(family: str) -> str:
    """Return the preset or the Hub id of a family's Turbo model. Raises `UserError` if it has none."""
    if f"{family}-turbo" in TURBO_PRESETS:
        return f"{family}-turbo"
    if turbo := FAMILIES[family].turbo:
        return turbo.repo
    others = ", ".join(name for name, spec in FAMILIES.items() if spec.turbo)
    raise UserError(
        f"Only {others} have a Turbo model to draw on, and this is {family}. Leave turbo out.", code="no_turbo_model"
    )
