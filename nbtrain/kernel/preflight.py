"""Everything that can be refused is refused here, before anything slow and before anything is written."""

from __future__ import annotations

import errno
import functools
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import LONGEST_NAME, nearest_existing
from nbtrain.core.job import Job
from nbtrain.data.captions import cut_off_warnings
from nbtrain.data.check import check_photos
from nbtrain.data.report import Report
from nbtrain.events import Stage
from nbtrain.kernel import local, versions, warm_worker
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.models.fetch import fetch
from nbtrain.planning import hardware
from nbtrain.planning.plan import Plan
from nbtrain.planning.search import starting_setup
from nbtrain.planning.setup import Setup
from nbtrain.runs import changes, hub
from nbtrain.runs.checkpoints import list_checkpoints
from nbtrain.runs.kept_photos import with_kept_photos
from nbtrain.runs.mirror import is_mirrored, working_folder
from nbtrain.runs.record import BaseRecord, Record, read_record

_OUR_NAMES = ("checkpoints", "previews", "samples", "kept-photos", "log.jsonl")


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


class Preflight:
    def __init__(self, job: Job, listener: events.Listener) -> None:
        self.listener = listener
        job = job.anchored()
        self.output = Path(job.output)
        _check_output(job)
        if count := hosts.launched_processes():
            job = job.replace(processes=count)
        self.job = with_kept_photos(job)
        self.old = self._earlier_record()
        repo = self.old.base.repo if self.old and self.old.job["model"] == job.model else None
        # A run stays on the commit that it began with.
        self.source = job.replace(revision=job.revision or self.old.base.revision) if self.old and repo else job
        self.base = describe(self.source)
        self.job = self.job.for_family(self.base.spec)
        self.given = sorted(job.given())
        self.kept: dict[str, Any] = {}
        """What the run began with, where today's defaults differ."""
        if self.old and self.step:
            self._keep_earlier_defaults(self.old)
        self.resolution = self.job.resolution or self.base.resolution

    @functools.cached_property
    def step(self) -> int:
        """How far the folder's earlier run has come."""
        if not self.old:
            return 0
        folders = [self.output, working_folder(self.old.id, self.output)]
        return max(
            [0, *self.old.exports, *(checkpoint.step for folder in folders for checkpoint in list_checkpoints(folder))]
        )

    def is_finished(self) -> bool:
        """Whether this very job has already run to its end. That needs neither a GPU nor the Hub."""
        stored = read_record(self.output)
        name = stored.exports.get(self.job.steps) if stored and stored.status == "finished" else None
        if not (self.old and name and (self.output / name).exists()):
            return False
        report = check_photos(self.job, self.resolution, None)
        same_commit = (
            self.base.hub
            and self.base.hub.revision == self.old.base.revision
            and self.old.job["model"] == self.job.model
        )
        base = replace(self.base, identity=self.old.base.identity) if same_commit else fetch(self.base, self.source)
        changes.accept_changes(self.old, self.record(base, report), self.job, self.step)
        return True

    def launch(self) -> Launch:
        job, say = self.job, self.say
        versions.require_supported()
        machine = local.this_machine(job, self.base, self.old)
        local.require_gpu(job, self.base, machine)
        report = check_photos(job, self.resolution, self.base, self._on_photo)
        changes.init_lora_mark(job, self.old)
        if job.hub_repo:
            say(hub.check_write_access(job.hub_repo))
        plan = self._plan(machine, report)
        for line in self.base.notes + (plan.notes if plan else ()):
            say(line)
        if self.base.hub:
            self.listener(events.Progress(Stage.DOWNLOADING))
        base = fetch(self.base, self.source)
        if base.folder != self.base.folder:  # the tokenizer may have only just arrived
            report.warnings[:] = sorted({*report.warnings, *cut_off_warnings(report.photos, base)})
        if report.remarks():
            say(listing("About the photos:", report.remarks(), most=12))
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

    def record(self, base: Base, report: Report) -> Record:
        origin = BaseRecord.of(base, self.job)
        new = Record(
            job=self.job.model_dump(mode="json"),
            given=self.given,
            base=origin,
            resolution=self.resolution,
            photos=changes.photo_marks(report),
        )
        new.init_lora = changes.init_lora_mark(self.job, self.old)
        if self.old:
            new.id, new.exports, new.exact = self.old.id, self.old.exports, self.old.exact
        return new

    def say(self, text: str) -> None:
        self.listener(events.Notice(text))

    def _earlier_record(self) -> Record | None:
        old = read_record(self.output)
        if old is None and (taken := [name for name in _OUR_NAMES if (self.output / name).exists()]):
            raise UserError(
                f"{self.output} is not an nbtrain run, but holds {', '.join(taken)}. Choose another output."
            )
        # The working copy may be ahead of a mirror that was failing.
        return (read_record(working_folder(old.id, self.output)) or old) if old and is_mirrored(self.job) else old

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
        plan = local.make_plan(job, base, machine, self.listener, mixed_shapes=len(shapes) > 1)
        if not plan.fits:
            raise UserError(plan.advice)
        return plan

    def _on_photo(self, done: int, total: int) -> None:
        if total >= 50:
            self.listener(events.Progress(Stage.CHECKING_PHOTOS, done, total))


def _check_output(job: Job) -> None:
    output = Path(job.output)
    hosts.require_mounted(output)
    try:
        os.stat(output)
    except OSError as error:
        # The system stops at the first folder that is missing, so the names below it are measured here.
        if error.errno == errno.ENAMETOOLONG or any(len(os.fsencode(part)) > LONGEST_NAME for part in output.parts):
            raise UserError(
                f"output's path is too long: a name in it may have {LONGEST_NAME} bytes. Shorten it."
            ) from None
    existing = nearest_existing(output)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(
            f"Cannot write the run to {output}: {existing} is not a writable folder. Choose another output."
        )
    for concept in job.all_concepts:
        if job.output == concept.images or (concept.class_images and output.is_relative_to(concept.class_images)):
            raise UserError(f"output is {output}, among your own pictures. Choose a folder of its own.")
