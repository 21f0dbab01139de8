"""`Resolved`: a job with everything worked out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbtrain.core.default_sources import Default
from nbtrain.core.errors import UserError
from nbtrain.core.findings import Finding, Level, at_level
from nbtrain.data.report import Report
from nbtrain.data.training_set import TrainingSet
from nbtrain.models.base import Base
from nbtrain.settings.job import Job
from nbtrain.settings.time_budget import TimeBudget


@dataclass(frozen=True)
class Resolved:
    """A job with its base model, its defaults and its data set, as `resolve` returns it."""

    job: Job
    """It has every setting at the value that training uses, and its length in `steps`."""
    given: tuple[str, ...]
    """The settings that the user gave. `epochs` and `minutes` count as `steps`."""
    defaults: Mapping[str, Default]
    """For each setting that was left out and whose default depends on anything: its value, and the reason."""
    kept: Mapping[str, Any]
    """The values that the job's run began with, where today's defaults differ."""
    base: Base
    pinned: Job
    """The job with the versions of the model and the VAE that its run began with, for `fetch`."""
    data: TrainingSet
    about_settings: tuple[Finding, ...]
    time_budget: TimeBudget | None = None
    """The job's `minutes`, if it has them. Until that budget `is_fixed`, the job's `steps` are only a guess."""

    @property
    def resolution(self) -> int:
        """The job's resolution, or else its base model's."""
        return self.job.resolution or self.base.resolution

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Everything that was noticed about the settings and the photos."""
        return *self.about_settings, *self.data.findings

    @property
    def errors(self) -> list[Finding]:
        """The findings that have to be fixed or answered before the job can train."""
        return at_level(self.findings, Level.ERROR)

    @property
    def has_mixed_shapes(self) -> bool:
        """Whether the pictures to train on, class images included, come in more than one shape."""
        shapes = {photo.bucket for photo in self.data.photos}
        for class_images in self.data.class_images.values():
            shapes |= {photo.bucket for photo in class_images}
            shapes.add((self.resolution, self.resolution))
        return len(shapes) > 1

    def with_quantize(self, quantize: str) -> Resolved:
        """Return a copy in which `quantize` has the value that the planner chose, which the run then keeps."""
        chosen = {"quantize": quantize}
        return replace(self, job=self.job.model_copy(update=chosen), pinned=self.pinned.model_copy(update=chosen))

    @property
    def open_budget(self) -> TimeBudget | None:
        """The time budget, if the steps that fill it have yet to be timed."""
        if self.time_budget and not self.time_budget.is_fixed:
            return self.time_budget
        return None

    def with_steps(self, steps: int) -> Resolved:
        """Return a copy whose job has this length."""
        return replace(self, job=self.job.model_copy(update={"steps": steps}))

    def require_usable(self) -> None:
        """Raise `UserError` if the job cannot train as it is."""
        errors = at_level(self.about_settings, Level.ERROR)
        if errors:
            raise UserError("\n".join(error.message for error in errors), self.errors)
        self.data.require_usable()

    def report(self) -> Report:
        """Return what the model will see, for people to look at."""
        data = self.data
        return Report(data.photos, data.class_images, list(self.findings), data.triggers, data.reader)
