"""On a fresh machine, the folder that a project names may be gone. An attempt's copy then stands in for it."""

from __future__ import annotations

import os
from pathlib import Path

from nbtrain.core.job import Job
from nbtrain.projects.attempts import Attempt
from nbtrain.runs.kept_photos import kept_copy, with_kept_photos
from nbtrain.runs.placing import Say


class VanishedPhotos:
    def __init__(self) -> None:
        self._whole: set[Path] = set()
        """Copies that have been checked, which is too slow to do after every cell."""

    def replaced_in(self, job: Job, attempts: list[Attempt], say: Say) -> Job:
        """Raises `UserError` if the copy is damaged."""
        places = dict(enumerate(map(Path, job.places_of_pictures)))
        gone = {index: place for index, place in places.items() if place.is_absolute() and not os.path.exists(place)}
        for attempt in attempts if gone else []:
            theirs = job.replace(output=attempt.output)
            copies = {place: kept_copy(theirs, attempt.record, index) for index, place in gone.items()}
            # Another name is a typing mistake, or other photos that are yet to come.
            if all(copy and copy.name == place.name for place, copy in copies.items()):
                return with_kept_photos(theirs, attempt.record, say, self._whole).replace(output=job.output)
        return job
