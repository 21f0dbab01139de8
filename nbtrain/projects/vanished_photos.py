"""On a fresh machine, the folder that a project names may be gone. An attempt's copy then stands in for it."""

from __future__ import annotations

import os
from pathlib import Path

from nbtrain.core.findings import Findings
from nbtrain.mirroring.kept_photos import with_kept_photos
from nbtrain.projects.attempts import Attempt
from nbtrain.settings.field_types import as_list
from nbtrain.settings.job import Job


class VanishedPhotos:
    """Replaces photo folders that are gone with an attempt's copy of them."""

    def __init__(self) -> None:
        self._whole: set[Path] = set()
        """Copies that have been checked, which is too slow to do after every cell."""

    def replaced_in(self, job: Job, attempts: list[Attempt], trained_places: list[str], findings: Findings) -> Job:
        """Return the job with a copy for each of the `trained_places` that is gone.

        Raises `UserError` if the copy is damaged.
        """
        for attempt in attempts:
            if copies := _copies_for(job, attempt.record.kept_photos, trained_places):
                record = attempt.record.model_copy(update={"kept_photos": copies})
                theirs = with_kept_photos(job.replace(output=attempt.output), record, findings, self._whole)
                job = theirs.replace(output=job.output)
        return job


def copied_places(attempts: list[Attempt]) -> list[str]:
    """Return the places of pictures that the records name, of the attempts that keep a copy."""
    places = []
    for attempt in attempts:
        if attempt.record.kept_photos:
            job = attempt.record.job
            for owner in (job, *job.get("concepts", ())):
                for name in ("images", "class_images", "masks", "sources"):
                    places += as_list(owner.get(name))
    return [place for place in places if os.path.isabs(place)]


def _copies_for(job: Job, kept: dict[int, str], trained_places: list[str]) -> dict[int, str]:
    """Return the copy for each of the job's places that is gone, by the place's index.

    Any other place is a mistake, or other photos that are yet to come, even if it ends in the same name.
    """
    places = job.places_of_pictures
    found = {}
    for index, place in enumerate(places):
        namesakes = {number: copy for number, copy in kept.items() if Path(copy).name == Path(place).name}
        if len(namesakes) > 1 or sum(Path(other).name == Path(place).name for other in places) > 1:
            # The name does not tell them apart, so only the position can.
            if index not in namesakes or len(places) != len(kept):
                continue
            namesakes = {index: kept[index]}
        if namesakes and place in trained_places and _is_gone(place):
            [found[index]] = namesakes.values()
    return found


def _is_gone(place: str) -> bool:
    return os.path.isabs(place) and not os.path.isfile(place) and not any(files for *_, files in os.walk(place))
