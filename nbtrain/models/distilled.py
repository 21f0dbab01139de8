"""Decide how a job trains on a model that was distilled to sample in a few steps."""

from __future__ import annotations

import os
from dataclasses import replace

from nbtrain.core.errors import UserError
from nbtrain.core.families.flow import FlowSpec
from nbtrain.models import downloads, part_files
from nbtrain.models.base import Base, PartFile
from nbtrain.settings.job import Job

_USUAL_ADAPTER_BYTES = 400_000_000  # for a plan, which does not ask the Hub


def with_training_adapter(base: Base, job: Job) -> Base:
    """Return the model with the job's training adapter. Raise `UserError` if training would ruin a distilled one."""
    name = job.training_adapter
    if name == "off":
        return base
    if name != "auto":
        return replace(base, training_adapter=_given(name, base))
    if not base.is_distilled:
        return base

    turbo = base.spec.turbo
    if turbo is None or turbo.training_adapter is None:
        way_out = f'Train on model = "{base.family}"'
        if turbo:
            way_out += ", and sample on the distilled model with run.sample(prompt, turbo=True)"
        message = (
            f"{job.model} is distilled to sample in a few steps. Training wears that away and turns its pictures"
            f" blurry, and no training adapter is published for it. {way_out}. To train on it all the same, set"
            ' training_adapter = "off".'
        )
        raise UserError.about("model", message, "distilled_model")
    published = PartFile(downloads.hub_location(turbo.training_adapter, None), size=_USUAL_ADAPTER_BYTES)
    note = (
        f"This is a Turbo model, so it trains under the frozen adapter {turbo.training_adapter.rpartition('/')[0]},"
        " which keeps it sampling in a few steps. Previews and your LoRA's file are without that adapter."
    )
    return replace(base, training_adapter=published, notes=(*base.notes, note))


def _given(name: str, base: Base) -> PartFile:
    if not isinstance(base.spec, FlowSpec):
        message = f"training_adapter is for the distilled transformers, and {base.family} is none. Leave it out."
        raise UserError.about("training_adapter", message, "takes_no_training_adapter")
    if os.path.isdir(name):
        raise UserError.about("training_adapter", f"training_adapter is the folder {name}. Name the LoRA's file.")
    return part_files.look_up(name, "training_adapter", "").file
