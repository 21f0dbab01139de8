"""On a fresh machine, the folder that a project names may be gone. An attempt's copy then stands in for it."""

from __future__ import annotations

import os
from pathlib import Path

from nbtrain.core.findings import Findings
from nbtrain.core.job import Job
from nbtrain.projects.attempts import Attempt
from nbtrain.runs.kept_photos import with_kept_photos


class VanishedPhotos:
    def __init__(self) -> None:
        self._whole: set[Path] = set()
        """Copies that have been checked, which is too slow to do after every cell."""

    def replaced_in(self, job: Job, attempts: list[Attempt], findings: Findings) -> Job:
        """Raises `UserError` if the copy is damaged."""
        for attempt in attempts:
            if copies := _copies_for(job, attempt.record.kept_photos):
                record = attempt.record.model_copy(update={"kept_photos": copies})
                theirs = with_kept_photos(job.replace(output=attempt.output), record, findings, self._whole)
                job = theirs.replace(output=job.output)
        return job


def _copies_for(job: Job, kept: dict[int, str]) -> dict[int, str]:
    """By name, since the job may have changed. Another name is a mistake, or other photos that are yet to come."""
    places, found = job.places_of_pictures, {}
    for index, place in enumerate(places):
        namesakes = {number: copy for number, copy in kept.items() if Path(copy).name == Path(place).name}
        if len(namesakes) > 1 or sum(Path(other).name == Path(place).name for other in places) > 1:
            namesakes = {index: kept[index]} if index in namesakes and len(places) == len(kept) else {}
        if namesakes and _is_gone(place):
            [found[index]] = namesakes.values()
    return found


def _is_gone(place: str) -> bool:
    return os.path.isabs(place) and not os.path.isfile(place) and not any(files for *_, files in os.walk(place))
