"""Update the paths in a run's job after the run has been moved or copied."""

from __future__ import annotations

import os
import zipfile
from contextlib import suppress
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.data.layouts.trees import Folder, Zip
from nbtrain.data.sources import content_digest
from nbtrain.mirroring.working_copies import is_working_copy
from nbtrain.runs.record import Record
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.policy import PathKind


def job_at(run: Path, record: Record) -> Job:
    """Return the record's job, with `run` as its output, and with the files that have moved along with it."""
    former = Path(record.job["output"])
    if former == run or is_working_copy(run):
        return Job.from_stored(record.job, record.given)

    def moved_along(path: str) -> str:
        """Return where `path` would be if it had kept its place relative to the run."""
        if not os.path.isabs(path) or Path(path).anchor != former.anchor:
            return path
        return os.path.normpath(run / os.path.relpath(path, former))

    photos = Job(**record.job).all_concepts[0].images
    has_copied_photos = moved_along(photos) != photos and _holds_its_photos(Path(moved_along(photos)), record)

    def current_path(_name: str, kind: PathKind, path: str) -> str:
        candidate = moved_along(path)
        has_moved_too = Path(path).is_relative_to(former) or not os.path.exists(path)
        is_copied_too = kind.holds_pictures and has_copied_photos
        if (has_moved_too or is_copied_too) and os.path.exists(candidate):
            return candidate
        return path

    settings = POLICIES.with_paths(record.job, current_path) | {"output": str(run)}
    return Job.from_stored(settings, record.given)


def _holds_its_photos(place: Path, record: Record) -> bool:
    """Return whether a folder or zip has a photo that the run was trained on. Its name alone may be chance."""
    with suppress(UserError, OSError):
        tree = Zip(place) if zipfile.is_zipfile(place) else Folder(place)
        for name in tree.names:
            if name in record.photos and record.photos[name].startswith(content_digest(tree.read(name))[:12]):
                return True
    return False
