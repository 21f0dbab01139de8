"""`resolve`: turn the job that the user gave into exactly what will be trained."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain.core.default_sources import Default
from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.data.scan import OnProgress, Scan, Scanner
from nbtrain.data.training_set import TrainingSet, training_set
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.starting import from_init_lora
from nbtrain.mirroring import kept_photos
from nbtrain.models.base import Base
from nbtrain.models.describe import describe, facts_of
from nbtrain.models.distilled import with_training_adapter
from nbtrain.resolving import pair_settings
from nbtrain.resolving.earlier_run import EarlierRun
from nbtrain.resolving.photo_checks import check_photos
from nbtrain.resolving.resolved import Resolved
from nbtrain.resolving.setting_checks import ask_about_triggers, check_settings
from nbtrain.runs.output_check import check_output
from nbtrain.settings.conflicts import LENGTHS
from nbtrain.settings.defaults import Facts, choose_defaults
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.limits import require_within_limits
from nbtrain.settings.policy import Group
from nbtrain.settings.time_budget import TimeBudget

_EDITS = ("captions", "excluded")
_ABOUT_THE_MODEL = {"model", *POLICIES.where(lambda policy: policy.group is Group.MODEL)}


def resolve(job: Job, earlier: EarlierRun | None = None, *, for_a_plan: bool = False) -> Resolved:
    """Work out the job's base model, its defaults and its data set. No weights are loaded, and nothing is written.

    A wrong setting raises `UserError`. Whatever is wrong with the photos, or in doubt, is among the result's findings.
    `earlier` is the run to continue, by default the one in the job's output folder.
    `for_a_plan` does without what a plan does not need: an output folder, `init_lora`'s file and a Hub data set.
    """
    return Resolver().resolve(job, earlier, for_a_plan=for_a_plan)


@dataclass(frozen=True)
class _Located:
    """A job whose places and base model have been looked up."""

    job: Job
    base: Base
    about_settings: Findings
    about_places: Findings


class Resolver:
    """Resolves one job after another, and remembers what was slow: decoded photos, and the Hub's answers."""

    def __init__(self, on_progress: OnProgress = lambda done, total: None, makes_thumbnails: bool = False) -> None:
        self.scanner = Scanner(on_progress, makes_thumbnails)
        self._located: dict[str, _Located] = {}
        self._remote_bases: dict[str, Base] = {}
        self._verified_copies: set[Path] = set()

    def look_again(self) -> None:
        """Forget what was read from the disk, so that the next call sees any changes."""
        self.scanner.look_again()
        self._located.clear()

    def resolve(self, job: Job, earlier: EarlierRun | None = None, *, for_a_plan: bool = False) -> Resolved:
        """Resolve a job as the function `resolve` does, reusing what earlier calls have read."""
        # Thousands of edited captions would be validated again at each step below, so they are put back at the end.
        edits = {name: getattr(job, name) for name in _EDITS if name in job.model_fields_set}
        given_job = job.without(*_EDITS).anchored()
        earlier = earlier or EarlierRun.at(Path(given_job.output))
        given = sorted({*_given_names(given_job), *edits})

        located = self._locate(given_job, earlier, for_a_plan)
        base = located.base
        findings = Findings(located.about_settings)
        kept = earlier.kept_values(given)

        # The photos are read by settings that have defaults, and other defaults then follow the photos.
        reading_job, _, _ = _apply_defaults(located.job, facts_of(base), kept)
        reading_job = reading_job.model_copy(update=edits)
        scan = self._scan(reading_job, base, for_a_plan)
        data = training_set(reading_job, scan, earlier.known_photo_names())
        facts = replace(facts_of(base), photos=len(data.photos), photos_in_epoch=data.photos_in_epoch)
        complete_job, defaults, kept = _apply_defaults(located.job, facts, kept)
        complete_job = _with_epochs_as_steps(complete_job, data, findings)
        time_budget = None
        if complete_job.minutes:
            usual_steps = choose_defaults(located.job.given(), facts)["steps"].value
            time_budget = earlier.time_budget(complete_job.minutes, usual_steps)
            complete_job = _with_minutes_as_steps(complete_job, time_budget, earlier, findings)
        if kept.get("resolution") == base.resolution:
            del kept["resolution"]
        if not any(item.scanned.entry.repeats > 1 or item.scanned.entry.name for item in data.items):
            kept.pop("kohya_folders", None)  # it makes no difference here

        check_settings(given_job, complete_job, base, findings)
        # Until that question is answered, the prompt may be an instruction, which has no trigger.
        if not any(finding.code == "pairs_in_doubt" for finding in data.findings):
            ask_about_triggers(complete_job, earlier.begun is not None, findings)
        pinned = earlier.pinned(complete_job)
        complete_job = complete_job.model_copy(update=edits)
        # A run that is under way goes on with the photos that it began with.
        doubts = Findings()
        if not earlier.begun:
            doubts = check_photos(given_job, data)
        data = replace(data, job=complete_job, findings=(*located.about_places, *data.findings, *doubts))
        return Resolved(complete_job, tuple(given), defaults, kept, base, pinned, data, tuple(findings), time_budget)

    def _locate(self, job: Job, earlier: EarlierRun, for_a_plan: bool) -> _Located:
        run = None
        if earlier.record:
            run = (earlier.record.id, earlier.record.segment.id, earlier.step)
        key = repr([job.given(), run, for_a_plan])
        if key not in self._located:
            self._located[key] = self._look_up(job, earlier, for_a_plan)
        return self._located[key]

    def _look_up(self, job: Job, earlier: EarlierRun, for_a_plan: bool) -> _Located:
        about_settings = Findings()
        about_places = Findings()
        require_within_limits(job)
        if not for_a_plan:
            with _errors_about("output"):
                check_output(job)
        job = kept_photos.as_local_again(job, earlier.record)
        job = pair_settings.with_found_sources(job, earlier.begun, about_places)
        with _errors_about("images"):
            job = kept_photos.with_kept_photos(job, earlier.record, about_places, self._verified_copies)
        with suppress(UserError):  # it may clash with a changed setting, which `train` refuses in its own words
            job = earlier.settled(job)
        with _errors_about("model"):
            base = self._describe(earlier.pinned(job))
        with _errors_about("training_adapter"):
            base = earlier.with_its_files(_with_training_adapter(base, job), job)
        job = pair_settings.with_method_for(job, base, about_settings)
        with _errors_about("init_lora"):
            return _with_init_lora(_Located(job, base, about_settings, about_places), earlier, for_a_plan)

    def _describe(self, job: Job) -> Base:
        key = repr(job.model_dump(include=_ABOUT_THE_MODEL))
        if key in self._remote_bases:
            return describe(job, known=self._remote_bases[key])
        base = describe(job)
        if base.hub or base.link or base.parts:
            self._remote_bases[key] = base
        return base

    def _scan(self, job: Job, base: Base, for_a_plan: bool) -> Scan:
        if for_a_plan and not all(os.path.isabs(place) for place in job.places_of_pictures):
            return Scan.of_nothing(job, base)
        return self.scanner.scan(job, base)


def _with_training_adapter(base: Base, job: Job) -> Base:
    """Return the model with its training adapter, if it has one. One that is on this machine has to fit it."""
    base = with_training_adapter(base, job)
    if base.training_adapter and base.training_adapter.path:
        open_lora(base.training_adapter.path, base)
    return base


def _with_init_lora(located: _Located, earlier: EarlierRun, for_a_plan: bool) -> _Located:
    """Return the job and its base with the layers and ranks of `init_lora`."""
    job = located.job
    begun = earlier.begun
    findings = located.about_settings
    # A run that recorded no layers took them from its settings.
    if not job.init_lora or (begun and begun.init_lora and not begun.adapters):
        return located
    if for_a_plan and not begun and not os.path.exists(job.init_lora):
        message = "init_lora is not here, so this plan is for the job's own rank and targets."
        findings.note("no_init_lora", "", message, "init_lora")
        return located
    recorded_layers = begun.adapters if begun else None
    beginning = from_init_lora(job, located.base, recorded_layers)
    for note in beginning.notes:
        findings.note("init_lora", "", note, "init_lora")
    return replace(located, job=beginning.job, base=beginning.base)


def _apply_defaults(job: Job, facts: Facts, kept: dict[str, Any]) -> tuple[Job, dict[str, Default], dict[str, Any]]:
    """Return the job with its defaults, those defaults, and the `kept` values that differ from them."""
    given = job.given()
    defaults = {name: default for name, default in choose_defaults(given, facts).items() if name not in given}
    if job.epochs or job.minutes:
        del defaults["steps"]
    values = {name: default.value for name, default in defaults.items()}
    with_defaults = job.with_values(values)
    differing = {name: value for name, value in kept.items() if value != getattr(with_defaults, name)}
    # They may clash with a changed setting, which `train` refuses in its own words.
    with suppress(UserError):
        complete_job = job.with_values(values | kept)
        for name in differing.keys() & defaults.keys():
            defaults[name] = Default(kept[name], "what the run began with")
        return complete_job, defaults, differing
    return with_defaults, defaults, {}


def _given_names(job: Job) -> list[str]:
    """Return the settings that were given, with `steps` for any that says how long to train."""
    return ["steps" if name in LENGTHS else name for name in job.given()]


def _with_minutes_as_steps(job: Job, budget: TimeBudget, earlier: EarlierRun, findings: Findings) -> Job:
    """Return the job with the steps that its run has fixed for its `minutes`, or else with a first guess."""
    job = job.replace(preview_every=job.preview_every)  # the timed pace counts on it, so it must not follow the steps
    if not (budget.is_fixed and earlier.begun):
        return job.replace(steps=budget.done + budget.usual_steps)
    steps = earlier.begun.job["steps"]
    message = f"minutes = {budget.minutes:g} is {steps} steps, as this run has timed them. To train on, raise minutes."
    findings.note("minutes", "", message, "minutes")
    return job.replace(steps=steps)


def _with_epochs_as_steps(job: Job, data: TrainingSet, findings: Findings) -> Job:
    """Return the job with its `epochs` as `steps`."""
    if not job.epochs:
        return job
    if not data.photos:
        message = f"Without the photos, epochs cannot be counted, so the time is for {job.steps} steps."
        findings.note("epochs", "", message, "epochs")
        return job
    counted = job.in_steps(data.photos_in_epoch)
    require_within_limits(counted)
    message = f"{job.epochs:g} epochs are {counted.steps} steps. To train on, raise epochs."
    findings.note("epochs", "", message, "epochs")
    return counted


@contextmanager
def _errors_about(setting: str) -> Iterator[None]:
    """Attach a finding about `setting` to a `UserError` that has none, so that the form can show it there."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error), error.as_findings("invalid_setting", setting), code=error.code) from None
