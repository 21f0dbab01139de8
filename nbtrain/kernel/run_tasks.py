"""What a `Run` asks of the warm worker: exports, and pictures from the model that it was trained on."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.remedies import Remedy
from nbtrain.kernel import warm_worker
from nbtrain.kernel.drawing import Drawer
from nbtrain.kernel.local import failed_modes
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.models.fetch import fetch
from nbtrain.planning.setup import Setup
from nbtrain.resolving.moves import job_at
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.record import Record
from nbtrain.settings.job import POLICIES, Job, ModelJob
from nbtrain.settings.methods import Layout
from nbtrain.tasks import Export


class RunTasks(Drawer):
    def __init__(
        self,
        run: Path,
        record: Record,
        model: str | os.PathLike[str] | None,
        device: str | None,
        memory_limit: float | str | None,
    ) -> None:
        self.run, self.record = run, record
        self.is_model_given = bool(model)
        spec = FAMILIES[record.base.family]
        trained = Job(**job_at(run, record).model_dump(mode="json"))
        job = trained.replace(
            **dict.fromkeys(POLICIES.where(lambda policy: policy.switch or policy.per_machine), "auto"),
            device=device or ("cpu" if trained.device == "cpu" else "auto"),
            memory_limit=trained.memory_limit if memory_limit is None else memory_limit,
            model=ModelJob(model=model).anchored().model if model else trained.model,
            revision=None if model else record.base.revision,
            prediction_type="auto" if spec.fixed_prediction else record.base.prediction_type,
            init_lora=None,
            vae=record.base.pinned_vae or trained.vae,
        )
        if model and spec.turbo and spec.names_turbo(job.model) and not spec.names_turbo(trained.model):
            job = job.replace(**spec.turbo.defaults)
        super().__init__(job, record.resolution, failed_modes(record))

    @property
    def size_multiple(self) -> int:
        """A full fine-tune draws without its base, which may be gone."""
        return super().size_multiple if self.job.training_method.has_frozen_base else 8

    def export(self, checkpoint: Checkpoint, record: Record, layout: Layout, listener: events.Listener) -> None:
        """Write a checkpoint in that layout. `record` has the settings that its step was trained with."""
        self.require_own_base()
        setup = Setup(record.resolution, precision=record.plan["precision"])
        job = self.job.replace(**record.leg_settings)
        request = Export(setup, job, self.base, self.run, record, checkpoint, layout)
        if layout != "lora":
            warm_worker.release()  # a whole model needs the RAM
        warm_worker.run(request, listener)

    @functools.cached_property
    def base(self) -> Base:
        model = self.job.model
        if os.path.isabs(model) and not os.path.exists(model):
            raise UserError(f"This run's base model is no longer at {model}. {Remedy.NAME_MODEL}")
        base = fetch(describe(self.job), self.job)
        if base.family != self.record.base.family:
            raise UserError(
                f"This run was trained on the {self.record.base.family} family, and {model} is {base.family}."
                " Give its own base."
            )
        if not self.is_model_given:  # whoever names a model may sample on another one, such as a Turbo
            self._require_identity(base)
        return replace(base, adapters=self.record.adapters)

    def require_own_base(self) -> None:
        """Raise `UserError` unless the base model is the very one that the run was trained on."""
        self._require_identity(self.base)

    def _require_identity(self, base: Base) -> None:
        if base.identity != self.record.base.identity:
            message = (
                f"{self.job.model} is not the model that this run was trained on: its weights or its VAE differ."
                f" The run needs its own. {Remedy.NAME_MODEL} To try a LoRA on another model, use"
                " nbtrain.Lora(run.weights, model=...) in a cell."
            )
            raise UserError.about("model", message, "other_base")
