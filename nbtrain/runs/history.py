"""`History`: read all copies of a run together, and work out where the run stands."""

from __future__ import annotations

import functools
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.checksums import Checksum, FileCheck, QuickCheck
from nbtrain.runs.copies import RunCopy, read_copies, records_newest_first
from nbtrain.runs.manifest import Entry, Kind
from nbtrain.runs.record import Record
from nbtrain.settings.methods import METHODS

Snapshot = Checkpoint | Entry
"""The saved weights of one step: a checkpoint, or the manifest entry of an export."""


class History:
    """A read-only view of a run, as its folders were when this was made.

    The first of `folders` is the run's own, and the others are working copies. With `thorough`, every file that is
    looked at is hashed; otherwise large files pass by their size until they are used. A job that is training passes
    its own `record`, since its segment may have saved nothing yet.
    """

    def __init__(self, folders: list[Path], thorough: bool = False, record: Record | None = None) -> None:
        self.folders = folders
        self.copies = read_copies(folders)
        self.check: FileCheck = Checksum.matches if thorough else QuickCheck()
        self.records = _latest_record_of_each_segment(self.copies)
        """Newest first."""
        self.all_checkpoints: list[Checkpoint] = []
        self.all_entries: list[Entry] = []
        for copy in self.copies:
            self.all_checkpoints += copy.checkpoints
            self.all_entries += copy.entries
        self.record = record or self._choose_current_record()
        """The current record. None if no folder holds a run."""

    def require_record(self) -> Record:
        """Return the current record. Raise `UserError` if there is none."""
        if self.record is None:
            raise self.copies[0].record_error or UserError(
                f"{self.folders[0]} is not a run: it has no run.json. Give the folder that the job named as output."
            )
        return self.record

    def record_at(self, step: int) -> Record:
        """Return the current record, with the settings that `step` was trained with."""
        record = self.require_record()
        segment = record.segment_at(step)
        if segment.id == record.segment.id:
            return record
        settings = segment.settings
        changed = [name for name, value in settings.items() if record.job.get(name) != value]
        return record.model_copy(update={"job": record.job | settings, "given": sorted({*record.given, *changed})})

    @property
    def newest_time(self) -> float:
        """When the newest segment in any copy began, in seconds since 1970."""
        return max((record.segment.began for record in self.records), default=0.0)

    @functools.cached_property
    def steps(self) -> list[int]:
        """The steps with an intact checkpoint or export, in order."""
        return sorted({snapshot.step for snapshot in self._usable_snapshots() if snapshot.is_intact(self.check)})

    @functools.cached_property
    def step(self) -> int:
        """The highest step with an intact checkpoint or export, or 0."""
        for snapshot in self._usable_snapshots():
            if snapshot.is_intact(self.check):
                return snapshot.step
        return 0

    @property
    def recorded_step(self) -> int:
        """The highest step that was saved, whether or not its files are still intact."""
        return max((snapshot.step for snapshot in self._usable_snapshots()), default=0)

    @property
    def is_finished(self) -> bool:
        """Whether the run has done all its steps, and exported the last."""
        if not self.record or self.step != self.record.job["steps"]:
            return False
        if self.record.status == "finished":
            return True
        # The final run.json may not have arrived, but the last step's export is proof enough.
        layout = METHODS[self.record.job["method"]].usual_layout
        return self.entry(layout, self.step, self.check) is not None

    @property
    def version(self) -> tuple[object, ...]:
        """A value that changes when another job, or a file that arrives late, moves the run on."""
        current = self.record.segment.id if self.record else None
        return (current, self.newest_time, self.step)

    def checkpoint_steps(self) -> list[int]:
        """Return the steps with an intact checkpoint, from which the run can resume or export again."""
        return [step for step in self.steps if self.checkpoint(step)]

    def has_step(self, step: int) -> bool:
        """Return whether that step has an intact checkpoint or export."""
        return any(one.step == step and one.is_intact(self.check) for one in self._usable_snapshots())

    def checkpoint(self, step: int | None = None, at_most: int | None = None) -> Checkpoint | None:
        """Return the intact checkpoint of `step`, or else the newest up to `at_most`. Every byte of it is checked."""
        candidates = [snapshot for snapshot in self._usable_snapshots() if isinstance(snapshot, Checkpoint)]
        candidates.sort(key=lambda checkpoint: (-checkpoint.step, not checkpoint.is_exact))
        for checkpoint in candidates:
            if step is not None and checkpoint.step != step:
                continue
            if at_most is not None and checkpoint.step > at_most:
                continue
            if checkpoint.is_intact():
                return checkpoint
        return None

    def checkpoints_in(self, folder: Path) -> list[Checkpoint]:
        """Return the current history's checkpoints in one copy, intact or not, oldest first."""
        return [one for one in self.all_checkpoints if one.run == folder and self.includes(one)]

    def entries(self, kind: Kind, step: int) -> list[Entry]:
        """Return the current history's manifest entries of that kind and step, intact or not."""
        return [one for one in self.all_entries if one.kind == kind and one.step == step and self.includes(one)]

    def entry(self, kind: Kind, step: int, check: FileCheck = Checksum.matches) -> Entry | None:
        """Return an intact entry of that kind and step, from the run's own folder if that has one."""
        return next((entry for entry in self.entries(kind, step) if entry.is_intact(check)), None)

    def includes(self, snapshot: Snapshot) -> bool:
        """Return whether the snapshot is part of the current history."""
        return self.record is not None and self.record.includes(snapshot.segment_id, snapshot.step)

    def record_of(self, snapshot: Snapshot) -> Record | None:
        """Return the newest record whose history includes the snapshot."""
        return next((one for one in self.records if one.includes(snapshot.segment_id, snapshot.step)), None)

    def snapshots(self) -> list[Snapshot]:
        """Return all checkpoints and exports, of every branch, highest step first."""
        exports = [entry for entry in self.all_entries if entry.is_export]
        # Within a step, exports come first, since they cost less to check.
        return sorted([*exports, *self.all_checkpoints], key=lambda snapshot: -snapshot.step)

    def _usable_snapshots(self) -> list[Snapshot]:
        """Return the current history's snapshots, without those from after training diverged."""
        snapshots = [snapshot for snapshot in self.snapshots() if self.includes(snapshot)]
        if self.record is None or self.record.sound_step is None:
            return snapshots
        return [snapshot for snapshot in snapshots if snapshot.step <= self.record.sound_step]

    def _choose_current_record(self) -> Record | None:
        """Take the newest segment that has an intact snapshot, and return the newest record that includes that.

        So a segment that has saved nothing is current only if it continues from the newest saved work.
        """
        segments = [segment for record in self.records for segment in record.segments]
        segments.sort(key=lambda segment: -segment.began)
        snapshots = self.snapshots()
        for candidate_id in dict.fromkeys(segment.id for segment in segments):
            for snapshot in snapshots:
                if snapshot.segment_id != candidate_id:
                    continue
                record = self.record_of(snapshot)
                if record and snapshot.is_intact(self.check):
                    return record
        return next(iter(self.records), None)


def _latest_record_of_each_segment(copies: list[RunCopy]) -> list[Record]:
    latest: dict[str, Record] = {}
    for record in records_newest_first(copies):
        latest.setdefault(record.segment.id, record)
    return list(latest.values())
