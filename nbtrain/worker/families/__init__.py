"""Model families. `catalog` holds what is known without torch; each other family module does the computing."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbtrain.models.base import Base
    from nbtrain.worker.families.family import Family


def open_family(base: Base) -> Family:
    family: Family = pkgutil.resolve_name(base.spec.implementation)(base)
    return family
