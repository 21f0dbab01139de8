"""Where a mirrored run is trained: a folder in the cache, found by the run's id and not by its path."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder
from nbtrain.core.run_folder import CHECKPOINTS, RECORD
from nbtrain.runs.copies import Copy
from nbtrain.runs.history import History
from nbtrain.runs.record import Record


@dataclass(frozen=True)
class WorkingCopy:
    folder: Path
    record: Record

    @property
    def output(self) -> Path:
        return Path(self.record.job["output"])


def open_history(run: Path, thorough: bool = False) -> History:
    """Of a run's folder together with its working copies on this machine."""
    known = _working_copies()
    return History([run, *(copy.folder for copy in _belonging_to(run, known))] if known else [run], thorough)


def working_folder(history: History, record: Record) -> Path:
    copies = [copy for copy in history.copies[1:] if any(one.id == record.id for one in copy.records())]
    return copies[0].folder if copies else cache_folder() / "runs" / f"{record.id[:20]}{record.leg.id}"


def is_working_copy(folder: Path) -> bool:
    return _is_same(folder.parent, cache_folder() / "runs")


def orphans(history: History) -> list[Path]:
    """Working copies with saved steps, of runs that were once in this folder and are not now."""
    return [
        copy.folder
        for copy in _working_copies()
        if _is_same(copy.output, history.folders[0]) and copy.folder not in history.folders
        if History([copy.folder]).step
    ]


def _belonging_to(run: Path, known: list[WorkingCopy]) -> list[WorkingCopy]:
    records, others = _records(run), [copy for copy in known if not _is_same(copy.folder, run)]
    ids = {record.id for record in records}
    # A folder that was emptied to start afresh is not one whose record is damaged.
    is_damaged = not ids and any(os.path.lexists(run / name) for name in (RECORD, CHECKPOINTS))
    own = [copy for copy in others if _is_same(copy.output, run) and (copy.record.id in ids or is_damaged)]
    return own or [copy for copy in others if _was_renamed(copy, records)]


def _was_renamed(copy: WorkingCopy, records: list[Record]) -> bool:
    """A copied run has the same id, so the folder must also know of this very start, and its first home be gone."""
    leg = copy.record.leg
    knows_of_it = any(
        record.job["output"] == copy.record.job["output"] or (leg.adopted is None and leg.id in record.leg_ids)
        for record in records
        if record.id == copy.record.id
    )
    return knows_of_it and all(record.id != copy.record.id for record in _records(copy.output))


def _records(run: Path) -> list[Record]:
    try:
        records = Copy.read(run).records()
    except UserError:  # of a newer format
        return []
    # A branch has an id of its own, though its checkpoints name the run that it was part of.
    return records[:1] if records and records[0].is_branch else records


def _working_copies() -> list[WorkingCopy]:
    folders = sorted((cache_folder() / "runs").glob("[!.]*"))
    return [WorkingCopy(folder, record) for folder in folders for record in _records(folder)[:1]]


def _is_same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
