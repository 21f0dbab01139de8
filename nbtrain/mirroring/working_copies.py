"""Find a run's working copies: the folders in the cache in which a mirrored run is trained.

They are matched by the run's id, so that a run finds them again after its folder has been renamed.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder
from nbtrain.core.run_folder import CHECKPOINTS, RECORD
from nbtrain.runs.copies import RunCopy
from nbtrain.runs.history import History
from nbtrain.runs.record import Record


@dataclass(frozen=True)
class WorkingCopy:
    """A folder in the cache, with the record that it holds."""

    folder: Path
    record: Record

    @property
    def output(self) -> Path:
        """The folder that it was being mirrored to."""
        return Path(self.record.job["output"])


def open_history(run: Path, thorough: bool = False) -> History:
    """Return the history of a run's folder together with its working copies on this machine."""
    return History([run, *(copy.folder for copy in _working_copies_of(run))], thorough)


def working_folder(history: History, record: Record) -> Path:
    """Return the working copy to train in: the one that the run has on this machine, or the path for a new one."""
    for copy in history.copies[1:]:
        if any(stored.id == record.id for stored in copy.records):
            return copy.folder
    return cache_folder() / "runs" / f"{record.id[:20]}{record.segment.id}"


def is_working_copy(folder: Path) -> bool:
    """Return whether the folder is a working copy in this machine's cache."""
    return _is_same_path(folder.parent, cache_folder() / "runs")


def orphans(history: History) -> list[Path]:
    """Return the working copies with saved steps whose run was once in this output folder, and is no longer."""
    found = []
    for copy in _all_working_copies():
        is_orphan = _is_same_path(copy.output, history.folders[0]) and copy.folder not in history.folders
        if is_orphan and History([copy.folder]).step:
            found.append(copy.folder)
    return found


def _working_copies_of(run: Path) -> list[WorkingCopy]:
    candidates = [copy for copy in _all_working_copies() if not _is_same_path(copy.folder, run)]
    if not candidates:
        return []
    records = _records_in(run)
    run_ids = {record.id for record in records}
    # With a damaged record, the path is all there is to go by. A folder that was emptied is meant as a fresh start.
    is_damaged = not records and (os.path.lexists(run / RECORD) or os.path.lexists(run / CHECKPOINTS))
    mirrored_here = [copy for copy in candidates if _is_same_path(copy.output, run)]
    own = [copy for copy in mirrored_here if is_damaged or copy.record.id in run_ids]
    return own or [copy for copy in candidates if _was_renamed(copy, records)]


def _was_renamed(copy: WorkingCopy, records: list[Record]) -> bool:
    """Return whether the working copy's run has moved to the folder that holds these records.

    A run that was copied has the same id. So the folder must also know of this working copy's output or segment, and
    the run must be gone from where it was.
    """
    same_run = [record for record in records if record.id == copy.record.id]
    segment = copy.record.segment
    knows_output = any(record.job["output"] == copy.record.job["output"] for record in same_run)
    knows_segment = not segment.is_format_1 and any(record.has_segment(segment.id) for record in same_run)
    if not knows_output and not knows_segment:
        return False
    return all(record.id != copy.record.id for record in _records_in(copy.output))


def _all_working_copies() -> list[WorkingCopy]:
    found = []
    for folder in sorted((cache_folder() / "runs").glob("[!.]*")):
        records = _records_in(folder)
        if records:
            found.append(WorkingCopy(folder, records[0]))
    return found


def _records_in(folder: Path) -> list[Record]:
    try:
        records = RunCopy.read(folder).records
    except UserError:  # of a newer format
        return []
    # A branch has an id of its own, though its checkpoints name the run that it was part of.
    if records and records[0].is_branch:
        return records[:1]
    return records


def _is_same_path(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
