"""What a plan needs to know of the photos, from their names and captions alone."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.data import model_captions
from nbtrain.data.check import list_photos, photos_in_epoch
from nbtrain.data.final_captions import choose
from nbtrain.data.photos import Findings
from nbtrain.data.sources import PhotoReader


@dataclass(frozen=True)
class Survey:
    photos_in_epoch: int
    captions: list[tuple[str, ...]]
    """Each photo's."""

    @property
    def photos(self) -> int:
        return len(self.captions)


def survey(job: Job) -> Survey:
    listed = list_photos(PhotoReader(job, 64), Findings())
    written = {one.file: one for one in model_captions.read(job).values()}
    captions = [
        choose(job, concept, number, entry, written.get(entry.file)).texts
        for number, concept, entries in listed
        for entry in entries
    ]
    return Survey(photos_in_epoch(listed, job), captions)


def survey_if_at_hand(job: Job) -> Survey | None:
    """A plan needs no photos, and downloads none."""
    if all(os.path.isabs(concept.images) for concept in job.all_concepts):
        with suppress(UserError, OSError):
            return survey(job)
    return None
