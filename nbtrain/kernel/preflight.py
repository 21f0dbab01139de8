"""Check a job before training, so that a mistake is reported before anything slow runs or anything is written."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass, replace
from pathlib import Path

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import UserError, listing
from nbtrain.core.findings import summarise
from nbtrain.data.priors import prior_file, prior_folder
from nbtrain.data.report import Report
from nbtrain.data.tokens import common_tags, prompt_warnings
from nbtrain.kernel import local, masking, versions, warm_worker
from nbtrain.kernel.downloading import fetch_while_encoding
from nbtrain.kernel.progress import photo_counter
from nbtrain.loras.fitting import open_lora
from nbtrain.mirroring.working_copies import open_history
from nbtrain.models.base import Base
from nbtrain.models.fetch import fetch
from nbtrain.models.other_parts import with_checked_small_files
from nbtrain.planning import hardware, time_fitting
from nbtrain.planning.plan import Plan
from nbtrain.planning.search import starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.publishing import hub_access
from nbtrain.resolving import changes
from nbtrain.resolving.earlier_run import EarlierRun
from nbtrain.resolving.resolved import Resolved
from nbtrain.resolving.resolver import Resolver
from nbtrain.runs import data_set, resuming
from nbtrain.runs.output_check import check_output
from nbtrain.runs.record import Record, parse_record
from nbtrain.settings.job import Job
from nbtrain.settings.preview_prompts import OPTIONS, split_options
from nbtrain.tasks import Deadline

_LEAST_GUESS = 200  # only a share of the guessed steps is timed, and that must not be too few


@dataclass
class Launch:
    """A job that is ready for its worker."""

    resolved: Resolved
    base: Base
    """With its files on this machine."""
    machine: hardware.Hardware
    plan: Plan | None
    """None for a small model of unknown architecture on a CPU, which is not worth a trace."""
    deadline: Deadline | None = None
    """When the job should end, for as long as its steps have yet to be timed."""

    @property
    def job(self) -> Job:
        """The job, with every setting filled in."""
        return self.resolved.job

    @functools.cached_property
    def report(self) -> Report:
        """The photos as the model will see them."""
        return self.resolved.report()

    @property
    def setup(self) -> Setup:
        """The precision and the memory switches to run with."""
        if self.plan:
            return self.plan.setup
        return starting_setup(self.job, self.base, self.machine)

    @property
    def class_folders(self) -> list[Path]:
        """For each class prompt, the folder of its generated images in the cache."""
        prompts = self.report.own_class_images
        return [prior_folder(self.base, self.job, prompt, self.setup.resolution) for prompt in prompts]

    @property
    def lacks_class_images(self) -> bool:
        """Whether any class images still have to be generated."""
        if not self.job.generate_class_images:
            return False
        for folder, own_images in zip(self.class_folders, self.report.own_class_images.values(), strict=True):
            needed = self.job.num_class_images - len(own_images)
            if not all(prior_file(folder, index).exists() for index in range(needed)):
                return True
        return False


class Preflight:
    """Resolves a job, and checks it against this machine and against the run that is already in its folder."""

    def __init__(self, job: Job, listener: events.Listener, from_step: int | None = None) -> None:
        self.began = time.time()
        self.listener = listener
        self.from_step = from_step
        self.given_job = job.anchored()
        launched = hosts.launched_processes()
        if launched:
            self.given_job = self.given_job.replace(processes=launched)
        self.output = Path(self.given_job.output)
        check_output(self.given_job)  # before the folder is opened
        self.history = open_history(self.output, thorough=True)
        resuming.require_run_or_unused(self.history)
        self.old = self.history.record
        """The record of the run that is in the folder, if there is one."""
        self._resolver = Resolver(photo_counter(listener))
        self.back_to = from_step
        if self._has_gone_back():
            self.back_to = None
        self.resolved = self._resolve(self.step)
        self.resolved.require_usable()

    @property
    def job(self) -> Job:
        """The job, with every setting filled in."""
        return self.resolved.job

    @property
    def step(self) -> int:
        """How far the folder's earlier run has come, or the step to which it goes back."""
        if self.back_to is not None:
            return self.back_to
        return self.history.step

    @functools.cached_property
    def start(self) -> resuming.Start:
        """The checkpoint that training starts from."""
        return resuming.choose_start(self.history, self.back_to)

    def is_finished(self) -> bool:
        """Return whether this very job has already run to its end. That needs neither a GPU nor the Hub."""
        old = self.old
        if not old or self.back_to is not None or self.resolved.open_budget:
            return False
        if self.job.steps != old.job["steps"] or not self.history.is_finished:
            return False
        self._require_same_run(old)
        return True

    def check(self) -> None:
        """Raise what training would be refused for. No weights are downloaded, unless the run is under way."""
        if self.is_finished():
            return
        self._plan(self._machine())
        self._require_extras()
        if self.old and self.start.step:
            self._require_same_run(self.old)

    def launch(self) -> Launch:
        """Plan the job, fetch its model, and say what is about to be trained."""
        machine = self._machine()
        self._require_extras()
        if masking.find_missing(self.job, self.resolved.data.photos, self.listener):
            self._resolver.look_again()
            self.resolved = self._resolve(self.step)
            self.resolved.require_usable()
        if self.job.quantize != "none":
            self.resolved = replace(self.resolved, base=with_checked_small_files(self.resolved.base, self.say))
        plan = self._plan(machine)
        setup = plan.setup if plan else starting_setup(self.job, self.resolved.base, machine)
        self.resolved = self.resolved.with_quantize(setup.quantize)
        self.say_about_settings()
        if plan:
            for note in plan.notes:
                self.say(note)
        deadline = self._open_the_length(plan)
        if self.resolved.base.is_remote:
            self.listener(events.Progress(events.Stage.DOWNLOADING))
        warm_worker.release()
        base = fetch_while_encoding(self.resolved, setup)
        if base.training_adapter and base.training_adapter.path:
            open_lora(base.training_adapter.path, base)  # raises if it does not fit
        launch = Launch(self.resolved, base, machine, plan, deadline)
        self._say_about_photos(base)
        self._say_about_setup(launch)
        return launch

    def next_record(self, launch: Launch) -> Record:
        """Return the record for the segment that starts now. Raise `UserError` if the run cannot take this job."""
        old = self.old
        checkpoint = self.start.checkpoint
        new = self._described(launch.base, self._begun)
        if old and checkpoint and checkpoint.step == self.job.steps and "record" in checkpoint.state:
            # Nothing is left to train, so what counts are the settings that made this step.
            old = old.model_copy(update={"job": parse_record(checkpoint.state["record"]).job})
        applied = []
        if old and self.step:
            applied = changes.accept_changes(old, new, self.job, self.step)
        if self.resolved.open_budget:  # its steps are only a guess so far
            applied = [line for line in applied if not line.startswith("steps: ")]

        for notice in self.start.notices:
            self.listener(notice)
        if applied:
            self.say(listing(f"These changes apply from step {self.start.step} on:", applied))
        if self.resolved.kept:
            lines = [f"{name} = {value!r}" for name, value in self.resolved.kept.items()]
            self.say(listing("The job leaves these out, so the run keeps what it began with:", lines))

        new.segments = resuming.with_new_segment(self.history, self.start.step, applied, new.adjustable_settings)
        new.from_step = self.from_step
        budget = self.resolved.time_budget
        if budget and budget.is_fixed:
            new.minutes = budget.minutes
        new.data_set = data_set.name_of(self.resolved.data)
        if old:
            new.id = old.id
            new.is_branch = old.is_branch
        if old and checkpoint:
            was_exact = checkpoint.state.get("record", {}).get("exact", old.exact)
            new.exact = checkpoint.is_exact and was_exact
            new.kept_photos = old.kept_photos
        return new

    def say(self, text: str, code: str = "") -> None:
        """Send a notice to the listener."""
        self.listener(events.Notice(text, code))

    def say_about_settings(self) -> None:
        """Send a notice for each finding about the job's settings."""
        for finding in self.resolved.about_settings:
            self.say(finding.message, finding.code)

    @property
    def _begun(self) -> Record | None:
        """The record of the folder's run, if training continues from one of its checkpoints."""
        return self.old if self.start.checkpoint else None

    def _resolve(self, step: int) -> Resolved:
        return self._resolver.resolve(self.given_job, EarlierRun(self.old, step))

    def _open_the_length(self, plan: Plan | None) -> Deadline | None:
        """If the job has minutes to fill, give it the plan's guess at its steps, and return when it should end."""
        budget = self.resolved.open_budget
        if not budget:
            return None
        if plan:
            self.resolved = self.resolved.with_steps(max(plan.job.steps, budget.done + _LEAST_GUESS))
        return Deadline(budget.minutes, self.began + 60 * budget.left)

    def _has_gone_back(self) -> bool:
        """Return whether this job has already gone back to `from_step`. After a disconnect, it must not do so again."""
        old = self.old
        if not old or self.from_step is None:
            return False
        if old.from_step != self.from_step or old.sound_step is not None:
            return False
        return not changes.differs_in_training(old, self._resolve(self.history.step).job)

    def _say_about_photos(self, base: Base) -> None:
        data = self.resolved.data
        job = self.job
        findings = list(data.findings)
        if base.folder != self.resolved.base.folder:  # the tokenizer may have only just arrived
            findings = data.findings_with_tokenizer(base)
        if findings:
            self.say(listing("About the photos:", summarise(findings), most=12))
        prompts = [job.preview_negative_prompt]
        for line in job.preview_prompts:
            text, options = split_options(line)
            prompts += [text, options.get("n")]
            for name in sorted(options.keys() - OPTIONS.keys()):
                self.say(f"--{name} is no option of a preview prompt here, so it is ignored.", "unknown_preview_option")
        for line in prompt_warnings(prompts, base, job):
            self.say(line)

    def _say_about_setup(self, launch: Launch) -> None:
        job = self.job
        machine = launch.machine
        is_wanted = {"xformers": job.attention == "xformers", "bitsandbytes": "8bit" in job.optimizer}
        for package, wanted in is_wanted.items():
            if wanted and package in machine.broken:
                self.say(f"{package} is not available here, so the job runs without it.")
        if job.compile and not launch.setup.compile:
            self.say(f"torch.compile gains nothing on the {machine.name}, so the job runs without it.")
        if job.processes not in ("auto", launch.setup.processes):
            self.say(
                f"A step has only {launch.setup.processes} image(s), so only that many of the {job.processes} processes"
                " train.",
                code="fewer_processes",
            )

    def _machine(self) -> hardware.Hardware:
        versions.require_supported()
        machine = local.this_machine(self.job, self.resolved.base, local.failed_modes(self.old))
        local.require_gpu(self.job, self.resolved.base, machine)
        return machine

    def _require_extras(self) -> None:
        """Check the LoRA to start from, the trackers, and the right to push."""
        changes.init_lora_fingerprint(self.job, self._begun)
        local.prepare_trackers(self.job)
        if self.job.hub_repo:
            self.say(hub_access.check_write_access(self.job.hub_repo))

    def _require_same_run(self, old: Record) -> None:
        base = self.resolved.base
        if (base.hub or base.link) and base.revision == old.base.revision and changes.names_same_base(old, self.job):
            base = replace(base, identity=old.base.identity)
        else:
            base = fetch(base, self.resolved.pinned)
        changes.accept_changes(old, self._described(base, old), self.job, self.step)

    def _described(self, base: Base, begun: Record | None) -> Record:
        data = self.resolved.data
        fingerprints = changes.photo_fingerprints(data.photos, data.class_images)
        record = changes.described(self.job, base, fingerprints, begun)
        record.given = list(self.resolved.given)
        record.tags = common_tags(data.photos)
        record.triggers = data.triggers
        return record

    def _plan(self, machine: hardware.Hardware) -> Plan | None:
        if not local.needs_plan(self.job, self.resolved.base, machine):
            return None
        plan = local.plan_of(self.resolved, machine, self.listener)
        if not plan.fits:
            raise UserError(plan.advice, code="does_not_fit")
        budget = plan.time_budget
        if budget and not time_fitting.steps_within(plan, budget.left):
            raise UserError.about("minutes", time_fitting.describe_length(plan, budget), "too_few_minutes")
        return plan
