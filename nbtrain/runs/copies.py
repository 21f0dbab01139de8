"""Read the copies of a run: their records, checkpoints and manifests, all in the current format."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nbtrain.migrations import run_files_format_1, run_segments
from nbtrain.runs import manifest
from nbtrain.runs.checkpoints import Checkpoint, list_checkpoints
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import DamagedRecordError, Record, parse_record, read_record, weights_name
from nbtrain.settings.job import Job


@dataclass
class RunCopy:
    """What one folder holds of a run. The folder is the run's own, or a working copy."""

    folder: Path
    checkpoints: list[Checkpoint]
    entries: list[Entry]
    record: Record | None = None
    """The content of run.json. None if that is missing or damaged."""
    record_error: DamagedRecordError | None = None
    """Set if run.json is damaged."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the folder without changing it. One that does not exist reads as empty."""
        copy = cls(folder, list_checkpoints(folder), manifest.read(folder))
        try:
            copy.record = read_record(folder)
        except DamagedRecordError as error:
            copy.record_error = error
        except OSError:
            pass  # the mount has dropped
        if copy.record and copy.record.segment.is_format_1:
            copy._adopt_format_1_files(copy.record)
        return copy

    @functools.cached_property
    def records(self) -> list[Record]:
        """The record in run.json, and for each other segment the record in its last checkpoint."""
        by_segment = {}
        if self.record:
            by_segment[self.record.segment.id] = self.record
        for checkpoint in reversed(self.checkpoints):
            if checkpoint.segment_id not in by_segment:
                with suppress(ValueError, KeyError, TypeError):
                    by_segment[checkpoint.segment_id] = parse_record(checkpoint.state["record"])
        return list(by_segment.values())

    def _adopt_format_1_files(self, record: Record) -> None:
        """Assign the checkpoints and exports that name no segment to the record's, in memory only."""
        unclaimed = {checkpoint.step: checkpoint for checkpoint in self.checkpoints if not checkpoint.segment_id}
        run_segments.adopt(record.segment, (checkpoint.fingerprint for checkpoint in unclaimed.values()))
        export_name = functools.partial(weights_name, record)
        listed = {entry.name for entry in self.entries}
        for stored in run_files_format_1.manifest_entries(
            self.folder, Job(**record.job), record.exports, unclaimed, export_name, listed
        ):
            self.entries.append(Entry(**stored, run=self.folder, segment_id=record.segment.id))


def read_copies(folders: list[Path]) -> list[RunCopy]:
    """Read each folder, and fill in what an older format did not store from what the other copies know."""
    copies = [RunCopy.read(folder) for folder in folders]
    records = records_newest_first(copies)
    run_segments.share_adopted(records)
    run_segments.fill_in_settings(records)
    for copy in copies:
        own_first = [copy.record, *records] if copy.record else records
        for index, checkpoint in enumerate(copy.checkpoints):
            if not checkpoint.segment_id:
                segment_id = run_segments.segment_that_adopted(checkpoint.fingerprint, own_first)
                copy.checkpoints[index] = replace(checkpoint, segment_id=segment_id)
    return copies


def records_newest_first(copies: list[RunCopy]) -> list[Record]:
    """Return the records of all copies, newest first. On a tie, those of the run's own folder come first."""
    records = [record for copy in copies for record in copy.records]
    return sorted(records, key=lambda record: (-record.segment.began, -record.revision))
