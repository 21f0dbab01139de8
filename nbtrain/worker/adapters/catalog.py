"""List the kinds of adapter, and open a job's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbtrain.models.base import Base
from nbtrain.settings.job import Job
from nbtrain.worker.adapters.adapter import Adapter
from nbtrain.worker.adapters.embedding import TextualInversion, WithEmbedding
from nbtrain.worker.adapters.loha import Loha
from nbtrain.worker.adapters.lokr import Lokr
from nbtrain.worker.adapters.lora import Lora

# Samples attach them in this order. A LoRA comes first, since it reaches into the layer that it wraps.
ADAPTERS: dict[str, Callable[[Job, Base], Adapter[Any]]] = {
    "lora": Lora,
    "lokr": Lokr,
    "loha": Loha,
    "embedding": TextualInversion,
}


def open_adapter(job: Job, base: Base) -> Adapter[Any]:
    """Return the adapter that the job trains."""
    if not job.training_method.adapts_layers:
        return ADAPTERS["embedding"](job, base)
    adapter = ADAPTERS[job.adapter](job, base)
    if job.embedding_vectors:
        return WithEmbedding(adapter, TextualInversion(job, base))
    return adapter
