"""`RunSampler`: generate pictures with the base model that a run was trained on."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.remedies import Remedy
from nbtrain.kernel.local import failed_modes
from nbtrain.kernel.sampling.sampler import Sampler
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.resolving.moves import job_at
from nbtrain.runs.record import Record
from nbtrain.settings.job import POLICIES, Job, ModelJob


class RunSampler(Sampler):
    """A sampler with a run's settings, on this machine. The other arguments are those of `Run`."""

    def __init__(
        self,
        run: Path,
        record: Record,
        model: str | os.PathLike[str] | None,
        device: str | None,
        memory_limit: float | str | None,
    ) -> None:
        self.run = run
        self.record = record
        self.is_model_given = bool(model)
        spec = FAMILIES[record.base.family]
        trained = Job(**job_at(run, record).model_dump(mode="json"))
        if not device:
            device = "cpu" if trained.device == "cpu" else "auto"
        if memory_limit is None:
            memory_limit = trained.memory_limit
        base_model = trained.model
        revision = record.base.revision
        if model:
            base_model = ModelJob(model=model).anchored().model
            revision = None
        quantize = trained.quantize
        is_on_turbo = bool(model) and spec.names_turbo(base_model) and not spec.names_turbo(trained.model)
        if is_on_turbo and "quantize" not in record.given:
            quantize = "auto"  # its files may be of another kind
        prediction_type = record.base.prediction_type
        if spec.fixed_prediction:
            prediction_type = "auto"
        # What suited the machine that trained may not suit this one.
        planned_again = POLICIES.where(lambda policy: policy.switch or policy.per_machine)
        job = trained.replace(
            **dict.fromkeys(planned_again, "auto"),
            device=device,
            memory_limit=memory_limit,
            model=base_model,
            revision=revision,
            prediction_type=prediction_type,
            quantize=quantize,
            init_lora=None,
            vae=record.base.pinned_vae or trained.vae,
        )
        if spec.turbo and is_on_turbo:
            job = job.replace(**spec.turbo.defaults)
        super().__init__(job, record.resolution, failed_modes(record))

    @property
    def base_identity(self) -> str:
        """The hash by which the base model is known."""
        if self.job.training_method.has_frozen_base:
            return super().base_identity
        return self.record.base.identity  # a full fine-tune samples without its base, which may be gone

    @property
    def size_multiple(self) -> int:
        """The number that the sides of a picture must be a multiple of."""
        if self.job.training_method.has_frozen_base:
            return super().size_multiple
        return 8  # a full fine-tune samples without its base, which may be gone

    @functools.cached_property
    def base(self) -> Base:
        """The base model, downloaded if needed, and checked against the run's record."""
        model = self.job.model
        if os.path.isabs(model) and not os.path.exists(model):
            raise UserError(f"This run's base model is no longer at {model}. {Remedy.NAME_MODEL}", code="base_is_gone")
        base = describe(self.job)
        if model == self.record.job["model"] or not self.is_model_given:
            base = self.record.base.pin(base)
        base = self._fetched(base)
        # The weights' identity outranks the name of their family, which a later release may have divided.
        if base.family != self.record.base.family and base.identity != self.record.base.identity:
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
