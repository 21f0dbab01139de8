"""Find the photos that a run's scores and comparisons are measured against."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.findings import Findings
from nbtrain.data.scan import Scanner
from nbtrain.data.training_set import training_set
from nbtrain.mirroring.kept_photos import with_kept_photos
from nbtrain.mirroring.working_copies import open_history
from nbtrain.models.base import Base
from nbtrain.resolving.moves import job_at
from nbtrain.runs import data_set
from nbtrain.runs.data_set import References
from nbtrain.runs.record import Record


def references(run: Path, record: Record) -> References:
    """Return the pictures that the run stored. If it has lost them, find the very same photos again."""
    folders = [*open_history(run).folders, Path(record.job["output"])]
    if record.is_branch:
        folders.append(run.parents[1])  # the run that it was set aside from
    if record.data_set:
        stored = data_set.load(record.data_set, folders)
        if stored:
            return stored
    return _from_the_photos(run, record)


def _from_the_photos(run: Path, record: Record) -> References:
    job = with_kept_photos(job_at(run, record), record, Findings())
    job = job.replace(
        resolution=record.resolution, class_images=None, generate_class_images=True, masks="off", crop_to_subject=False
    )
    # The base model may be gone, and only its family matters for the crops.
    family = Base(record.base.family, FAMILIES[record.base.family].configs)
    data = training_set(job, Scanner().scan(job, family))
    trained = record.photo_hashes
    items = []
    for item in data.items:
        # A record that was recovered from a checkpoint lists no photos.
        if item.photo and (not trained or item.photo.digest[:12] in trained):
            items.append(item)
    found = data_set.references_of(replace(data, items=tuple(items)))
    if not found.subject and not found.pairs:
        raise UserError(
            f"The photos that this run was trained on are no longer in {job.all_concepts[0].images}. Put them back."
        )
    return found
