"""Where a mirrored run is trained: a folder in the cache, found by the run's id and not by its path."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder
from nbtrain.core.run_folder import CHECKPOINTS, MANIFEST, RECORD
from nbtrain.runs.copies import Copy
from nbtrain.runs.history import History
from nbtrain.runs.record import Record


@dataclass(frozen=True)
class WorkingCopy:
    folder: Path
    run_id: str
    output: Path


def open_history(run: Path, thorough: bool = False) -> History:
    """Of a run's folder together with its working copies on this machine."""
    known = _working_copies()
    return History([run, *(copy.folder for copy in _belonging_to(run, known))] if known else [run], thorough)


def working_folder(history: History, record: Record) -> Path:
    copies = [copy for copy in history.copies[1:] if any(one.id == record.id for one in copy.records())]
    return copies[0].folder if copies else cache_folder() / "runs" / f"{record.id[:20]}{record.leg.id}"


def orphans(history: History) -> list[Path]:
    """Working copies with saved steps, of runs that were once in this folder and are not now."""
    return [
        copy.folder
        for copy in _working_copies()
        if _is_same(copy.output, history.folders[0]) and copy.folder not in history.folders
        if History([copy.folder]).step
    ]


def _belonging_to(run: Path, known: list[WorkingCopy]) -> list[WorkingCopy]:
    ids = _ids(run)
    # A folder that was emptied to start afresh is not one whose record is damaged.
    has_traces = any(os.path.lexists(run / name) for name in (RECORD, CHECKPOINTS, MANIFEST))

    def belongs(copy: WorkingCopy) -> bool:
        if _is_same(copy.output, run):
            return copy.run_id in ids or (not ids and has_traces)
        # A renamed run takes its working copy along. A copied one leaves it to the original.
        return copy.run_id in ids and copy.run_id not in _ids(copy.output)

    return [copy for copy in known if not _is_same(copy.folder, run) and belongs(copy)]


def _ids(run: Path) -> set[str]:
    try:
        records = Copy.read(run).records()
    except UserError:  # of a newer format
        return set()
    # A branch has an id of its own, though its checkpoints name the run that it was part of.
    return {record.id for record in (records[:1] if records and records[0].is_branch else records)}


def _working_copies() -> list[WorkingCopy]:
    found = []
    for folder in sorted((cache_folder() / "runs").glob("[!.]*")):
        try:
            records = Copy.read(folder).records()
        except UserError:
            continue
        found += [WorkingCopy(folder, record.id, Path(record.job["output"])) for record in records[:1]]
    return found


def _is_same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
