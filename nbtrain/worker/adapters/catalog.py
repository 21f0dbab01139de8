"""List the kinds of adapter, and open a job's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbtrain.models.base import Base
from nbtrain.settings.job import Job
from nbtrain.worker.adapters.adapter import Adapter
from nbtrain.worker.adapters.lora import Lora

ADAPTERS: dict[str, Callable[[Job, Base], Adapter[Any]]] = {
    "lora": Lora,
}


def open_adapter(job: Job, base: Base) -> Adapter[Any]:
    """Return the job's adapter. `Job` has no setting that chooses the kind, so it is LoRA, which includes DoRA."""
    return ADAPTERS["lora"](job, base)
