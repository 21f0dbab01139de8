"""Every family, and how to tell which one a model is of."""

from __future__ import annotations

from nbtrain.core.families.flux import FLUX1, KLEIN
from nbtrain.core.families.spec import FamilySpec
from nbtrain.core.families.stable_diffusion import SD15, SD21, SDXL

FAMILIES: dict[str, FamilySpec] = {spec.name: spec for spec in (SD15, SD21, SDXL, KLEIN, FLUX1)}
PRESETS = ("practice", *FAMILIES)


def families_of_pipeline(pipeline: str) -> list[FamilySpec]:
    return [spec for spec in FAMILIES.values() if spec.pipeline == pipeline]


def family_of_file(tensor_names: list[str]) -> FamilySpec | None:
    """The family of a single file, from where it keeps its text encoders."""
    for spec in FAMILIES.values():
        prefixes = spec.text_prefixes.values()
        if prefixes and all(any(name.startswith(prefix) for name in tensor_names) for prefix in prefixes):
            return spec
    return None
