"""Everything that can be refused is refused here, before anything slow and before anything is written."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import UserError, listing
from nbtrain.core.job import BEFORE_THEY_EXISTED, Job
from nbtrain.core.limits import require_within_limits
from nbtrain.core.rates import rate_warnings
from nbtrain.data.captions import common_tags, cut_off_warnings, prompt_warnings
from nbtrain.data.check import check_photos
from nbtrain.data.priors import prior_file, prior_folder
from nbtrain.data.report import Report
from nbtrain.data.survey import survey
from nbtrain.data.text_load import text_load
from nbtrain.events import Stage
from nbtrain.kernel import local, versions, warm_worker
from nbtrain.kernel.masking import check_with_masks
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.models.fetch import fetch
from nbtrain.planning import hardware
from nbtrain.planning.plan import Plan
from nbtrain.planning.search import starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.runs import changes, hub_access, resuming
from nbtrain.runs.kept_photos import as_local_again, with_kept_photos
from nbtrain.runs.output_check import check_output
from nbtrain.runs.pair_settings import for_base, with_found_sources
from nbtrain.runs.record import Record
from nbtrain.runs.working_copies import open_history


@dataclass
class Launch:
    """A job that is ready for its worker."""

    job: Job
    base: Base
    report: Report
    machine: hardware.Hardware
    plan: Plan | None
    """None for a small model of unknown architecture on a CPU, which is not worth a trace."""

    @property
    def setup(self) -> Setup:
        return self.plan.setup if self.plan else starting_setup(self.job, self.base, self.machine)

    @property
    def class_folders(self) -> list[Path]:
        prompts = self.report.own_class_images
        return [prior_folder(self.base, self.job, prompt, self.setup.resolution) for prompt in prompts]

    @property
    def lacks_class_images(self) -> bool:
        wanted = self.job.num_class_images if self.job.generate_class_images else 0
        sets = zip(self.class_folders, self.report.own_class_images.values(), strict=True)
        return any(not prior_file(folder, index).exists() for folder, own in sets for index in range(wanted - len(own)))


class Preflight:
    def __init__(self, job: Job, listener: events.Listener, from_step: int | None = None) -> None:
        self.listener = listener
        job = job.anchored()
        self.output = Path(job.output)
        check_output(job)
        if count := hosts.launched_processes():
            job = job.replace(processes=count)
        self.history = open_history(self.output, thorough=True)
        resuming.require_ours(self.history)
        self.old = old = self.history.record
        self.given = sorted(job.in_steps(1).given())
        job = as_local_again(job, old)
        begun = old if self.history.step and from_step != 0 else None
        job = with_found_sources(changes.with_earlier_rules(job, begun) if begun else job, begun, self.say)
        self.job = with_kept_photos(job, old, self.say)
        if job.epochs:
            self.job = self.job.in_steps(survey(self.job).photos_in_epoch)
            require_within_limits(self.job)
            self.say(f"{job.epochs:g} epochs are {self.job.steps} steps. To train on, raise epochs.")
        # A run stays on the commit, or the version, that it began with.
        pinned = old.base.revision if old and old.job["model"] == job.model else None
        self.source = job.replace(revision=job.revision or pinned) if pinned else job
        if old and old.base.pinned_vae and old.job.get("vae") == job.vae:
            self.source = self.source.replace(vae=old.base.pinned_vae)
        self.base = describe(self.source)
        self.job = for_base(self.job, self.base).for_family(self.base.spec)
        self.source = for_base(self.source, self.base)
        if self.job.follows_photos:
            self.job = self.job.for_photos(survey(self.job).photos)
        beginning = changes.with_init_lora(self.job, self.base, begun)
        self.job, self.base, self.notes = beginning.job, beginning.base, beginning.notes
        self.kept: dict[str, Any] = {}
        """What the run began with, where today's defaults differ."""
        as_given = self.job, self.source
        if old and self.history.step:
            self._keep_earlier_defaults(old)
        # The same cell, run again after a disconnect, must not go back a second time.
        went_back = old and old.from_step == from_step and not changes.differs_in_training(old, self.job)
        self.from_step, self.back_to = from_step, None if went_back and old and old.sound_step is None else from_step
        if self.back_to == 0:
            (self.job, self.source), self.kept = as_given, {}
        self.resolution = self.job.resolution or self.base.resolution

    @property
    def step(self) -> int:
        """How far the folder's earlier run has come, or the step to which it goes back."""
        return self.history.step if self.back_to is None else self.back_to

    @functools.cached_property
    def start(self) -> resuming.Start:
        return resuming.choose_start(self.history, self.back_to)

    def is_finished(self) -> bool:
        """Whether this very job has already run to its end. That needs neither a GPU nor the Hub."""
        old, job = self.old, self.job
        if not (old and self.back_to is None and job.steps == old.job["steps"] and self.history.is_finished):
            return False
        self._require_same_run(old, check_photos(job, self.resolution, None))
        return True

    def check(self) -> None:
        """Raise what training would be refused for. No weights are downloaded, unless the run is under way."""
        if self.is_finished():
            return
        report = check_photos(self.job, self.resolution, self.base)
        self._plan(self._machine(), report)
        self._require_companions()
        if self.old and self.start.step:
            self._require_same_run(self.old, report)

    def launch(self) -> Launch:
        job, say, machine = self.job, self.say, self._machine()
        report = check_with_masks(job, self.base, self.listener, self._on_photo)
        self._require_companions()
        plan = self._plan(machine, report)
        for line in (
            *self.base.notes,
            *self.notes,
            *rate_warnings(job, self.base.is_full_size),
            *(plan.notes if plan else ()),
        ):
            say(line)
        if self.base.is_remote:
            self.listener(events.Progress(Stage.DOWNLOADING))
        base = fetch(self.base, self.source)
        if base.folder != self.base.folder:  # the tokenizer may have only just arrived
            report.warnings[:] = sorted({*report.warnings, *cut_off_warnings(report.photos, base, job)})
        if report.remarks():
            say(listing("About the photos:", report.remarks(), most=12))
        for line in prompt_warnings([*job.preview_prompts, job.preview_negative_prompt], base, job):
            say(line)
        launch = Launch(job, base, report, machine, plan)
        for package, wanted in (("xformers", job.attention == "xformers"), ("bitsandbytes", "8bit" in job.optimizer)):
            if wanted and package in machine.broken:
                say(f"{package} is not available here, so the job runs without it.")
        if job.compile and not launch.setup.compile:
            say(f"torch.compile gains nothing on the {machine.name}, so the job runs without it.")
        if job.processes not in ("auto", launch.setup.processes):
            say(
                f"A step has only {launch.setup.processes} image(s), so only that many of the {job.processes} processes"
                " train."
            )
        warm_worker.release()
        return launch

    def next_record(self, launch: Launch) -> Record:
        """For the leg that begins now. Raises `UserError` if the run cannot go on with this job."""
        old, checkpoint = self.old, self.start.checkpoint
        new = self._described(launch.base, launch.report, old if checkpoint else None)
        if old and checkpoint and checkpoint.step == self.job.steps and "record" in checkpoint.state:
            # Nothing is left to train, so what counts are the settings that made this step.
            old = old.model_copy(update={"job": BEFORE_THEY_EXISTED | checkpoint.state["record"]["job"]})
        applied = changes.accept_changes(old, new, self.job, self.step) if old and self.step else []
        for note in self.start.notes:
            self.say(note)
        if applied:
            self.say(listing(f"These changes apply from step {self.start.step} on:", applied))
        if self.kept:
            lines = [f"{name} = {value!r}" for name, value in self.kept.items()]
            self.say(listing("The job leaves these out, so the run keeps what it began with:", lines))
        new.lineage, new.from_step = resuming.next_lineage(self.history, self.start.step, applied), self.from_step
        if old:
            new.id, new.is_branch = old.id, old.is_branch
        if old and checkpoint:
            new.exact = checkpoint.is_exact and checkpoint.state.get("record", {}).get("exact", old.exact)
            new.kept_photos = old.kept_photos
        return new

    def say(self, text: str) -> None:
        self.listener(events.Notice(text))

    def _machine(self) -> hardware.Hardware:
        versions.require_supported()
        machine = local.this_machine(self.job, self.base, local.failed_modes(self.old))
        local.require_gpu(self.job, self.base, machine)
        return machine

    def _require_companions(self) -> None:
        """The LoRA to start from, the trackers, and the right to push."""
        changes.init_lora_mark(self.job, self.old if self.start.step else None)
        local.prepare_trackers(self.job)
        if self.job.hub_repo:
            self.say(hub_access.check_write_access(self.job.hub_repo))

    def _require_same_run(self, old: Record, report: Report) -> None:
        base, job = self.base, self.job
        is_same_commit = base.is_remote and base.revision == old.base.revision and changes.names_same_base(old, job)
        base = replace(base, identity=old.base.identity) if is_same_commit else fetch(base, self.source)
        changes.accept_changes(old, self._described(base, report, old), job, self.step)

    def _described(self, base: Base, report: Report, begun: Record | None) -> Record:
        marks = changes.photo_marks(report.photos, report.own_class_images)
        return changes.described(self.job, base, marks, begun).model_copy(
            update={"given": self.given, "tags": common_tags(report.photos)}
        )

    def _keep_earlier_defaults(self, old: Record) -> None:
        kept = changes.earlier_defaults(old, self.job, self.given, self.base.resolution)
        with suppress(UserError):  # they clash with a changed setting, which is refused in its own words
            self.job, self.source, self.kept = self.job.replace(**kept), self.source.replace(**kept), kept

    def _plan(self, machine: hardware.Hardware, report: Report) -> Plan | None:
        job, base = self.job, self.base
        if not local.needs_plan(job, base, machine):
            return None
        shapes = {photo.bucket for photo in report.photos} | {
            photo.bucket for own in report.own_class_images.values() for photo in own
        }
        shapes |= {(self.resolution, self.resolution)} if report.own_class_images else set()
        texts = text_load(job, base, [photo.captions for photo in report.photos])
        plan = local.make_plan(job, base, machine, self.listener, len(shapes) > 1, texts=texts)
        if not plan.fits:
            raise UserError(plan.advice)
        return plan

    def _on_photo(self, done: int, total: int) -> None:
        if total >= 50:
            self.listener(events.Progress(Stage.CHECKING_PHOTOS, done, total))
