"""One module for each model family, behind `Family`. Their specs are in `core.families`."""

from __future__ import annotations

import pkgutil

from nbtrain.models.base import Base
from nbtrain.worker.families.family import Family


def open_family(base: Base) -> Family:
    family: Family = pkgutil.resolve_name(f"{__name__}.{base.spec.implementation}")(base)
    return family
