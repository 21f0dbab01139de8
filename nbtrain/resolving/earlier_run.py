"""What a job takes over from the run that is already in its output folder."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nbtrain.core.errors import UserError
from nbtrain.mirroring.working_copies import open_history
from nbtrain.models.base import Base
from nbtrain.runs.record import Record
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.policy import Resume
from nbtrain.settings.time_budget import TimeBudget

_KEPT_RULES = (Resume.FIXED, Resume.ADJUSTABLE, Resume.LISTED)
_KEPT = (*POLICIES.where(lambda policy: policy.resume in _KEPT_RULES), "resolution", "kohya_folders", "preview_every")
_SETTLED = ("quantize", "training_adapter")


@dataclass(frozen=True)
class EarlierRun:
    """The run in a job's output folder. `record` is None if the folder holds no run."""

    record: Record | None = None
    step: int = 0
    """0 if it has saved nothing, or is to be begun anew."""

    @classmethod
    def at(cls, output: Path) -> Self:
        """Return the run in that folder. One that cannot be read counts as none."""
        with suppress(UserError, OSError):  # `train` says what is wrong with the folder
            history = open_history(output)
            return cls(history.record, history.step)
        return cls()

    @property
    def begun(self) -> Record | None:
        """The record, if the run has saved a step that the job would continue from."""
        return self.record if self.step else None

    def kept_values(self, given: Collection[str]) -> dict[str, Any]:
        """Return the values that the run began with, for the settings that were given neither then nor now."""
        if not self.begun:
            return {}
        began_with = self.begun.job | {"resolution": self.begun.resolution}
        ever_given = {*given, *self.begun.given, *_SETTLED}
        return {name: began_with[name] for name in _KEPT if name in began_with and name not in ever_given}

    def time_budget(self, minutes: float, usual_steps: int) -> TimeBudget:
        """Return what a job's `minutes` mean for the run. Raise `UserError` if it has used them up already."""
        begun = self.begun
        if not begun:
            return TimeBudget(minutes, usual_steps)
        if begun.minutes:
            spent = begun.minutes * self.step / begun.job["steps"]
        else:
            spent = self.step * (begun.plan.get("step_seconds") or 0) / 60
        is_fixed = begun.minutes == minutes
        if spent >= minutes and not is_fixed:
            message = (
                f"minutes is {minutes:g}, and the run in this output has had about {spent:.3g}. Raise minutes to"
                " continue it. For a new run, choose another output."
            )
            raise UserError.about("minutes", message, "past_last_step")
        return TimeBudget(minutes, usual_steps, self.step, spent, is_fixed)

    def settled(self, job: Job) -> Job:
        """Return the job with the run's own choice for each setting about its base model that is left on `auto`."""
        if not self.begun:
            return job
        return job.with_values({name: self.begun.job[name] for name in _SETTLED if getattr(job, name) == "auto"})

    def with_its_files(self, base: Base, job: Job) -> Base:
        """Return the job's model with the files that the run began with, whatever its preset names today."""
        if self.begun and self.begun.job["model"] == job.model:
            return self.begun.base.pin(base)
        return base

    def pinned(self, job: Job) -> Job:
        """Return the job with the commit, or the version, of the model and the VAE that the run began with."""
        old = self.record
        if old is None:
            return job
        if old.base.revision and old.job["model"] == job.model and not job.revision:
            job = job.replace(revision=old.base.revision)
        if old.base.pinned_vae and old.job.get("vae") == job.vae:
            job = job.replace(vae=old.base.pinned_vae)
        return job

    def known_photo_names(self) -> set[str]:
        """Return the run's names in `excluded` and `captions`. Such a photo may be gone without being a mistake."""
        if not self.begun:
            return set()
        return {*self.begun.job.get("excluded", ()), *self.begun.job.get("captions", ())}
