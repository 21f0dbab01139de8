"""A run's job as it is after the run has been moved or copied."""

from __future__ import annotations

import os
from pathlib import Path

from nbtrain.core.job import POLICIES, Job
from nbtrain.core.policy import PathKind
from nbtrain.runs.record import Record
from nbtrain.runs.working_copies import is_working_copy


def job_at(run: Path, record: Record) -> Job:
    """Return the record's job, with `run` as its output, and with the files that have moved along with it."""
    former = Path(record.job["output"])
    if former == run or is_working_copy(run):
        return Job.from_stored(record.job, record.given)

    def followed(_name: str, _kind: PathKind, path: str) -> str:
        if not os.path.isabs(path) or Path(path).anchor != former.anchor:
            return path
        there = os.path.normpath(run / os.path.relpath(path, former))
        has_moved_too = Path(path).is_relative_to(former) or not os.path.exists(path)
        return there if has_moved_too and os.path.exists(there) else path

    settings = POLICIES.with_paths(record.job, followed) | {"output": str(run)}
    return Job.from_stored(settings, record.given)
