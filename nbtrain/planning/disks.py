"""Which file system takes which of a job's files, and how much room it has for them."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from nbtrain.core import hosts
from nbtrain.core.files import GIB, cache_folder, files_under, nearest_existing
from nbtrain.core.run_folder import CHECKPOINTS
from nbtrain.mirroring.mirror import is_mirrored
from nbtrain.models import downloads, links
from nbtrain.models.base import Base, HubLocation, Link
from nbtrain.settings.job import Job


class Need(StrEnum):
    """Something that a job needs disk space for. The values appear in messages."""

    DOWNLOAD = "the download"
    CLASS_IMAGES = "class images"
    TEXT = "encoded captions"
    RUN = "the run"
    MIRROR = "the run's copy"
    KEPT_CLASS_IMAGES = "the run's class images"


_CACHED = (Need.CLASS_IMAGES, Need.TEXT)


@dataclass(frozen=True)
class Disk:
    """One file system that a job writes to: a `folder` on it, its free space, and the `needs` that it has to hold."""

    folder: Path
    free_gib: float
    """This includes what an earlier start of the job has already written, which it does not need again."""
    needs: tuple[Need, ...]


@dataclass(frozen=True)
class _Place:
    need: Need
    folder: Path
    taken: Path | None = None
    """Where an earlier start may have written part of it."""


def probe(job: Job, base: Base) -> tuple[Disk, ...]:
    """Return the file systems that the job writes to, each with its free space."""
    systems: dict[tuple[int, int], list[_Place]] = {}
    for place in _places(job, base):
        folder = nearest_existing(place.folder)
        # A folder with a quota has a size of its own, and some network mounts report none.
        usage = shutil.disk_usage(folder)
        if any(usage):
            systems.setdefault((folder.stat().st_dev, usage[0]), []).append(place)
    return tuple(map(_disk, systems.values()))


def downloaded_gib(job: Job, base: Base) -> float:
    """Return how much has been downloaded from the repos and the links that the model comes from."""
    return _taken_bytes([place for place in _places(job, base) if place.need is Need.DOWNLOAD]) / GIB


def _places(job: Job, base: Base) -> list[_Place]:
    output = Path(job.output)
    places = [_Place(need, cache_folder()) for need in _CACHED]
    if is_mirrored(job):
        places += [_Place(Need.RUN, cache_folder()), _Place(Need.MIRROR, output, output / CHECKPOINTS)]
    else:
        places.append(_Place(Need.RUN, output, output / CHECKPOINTS))
    if is_mirrored(job) or hosts.keeps_only_output():
        places.append(_Place(Need.KEPT_CLASS_IMAGES, output))
    files = [*base.parts.values(), *base.small_files.values()]
    sources = [base.hub, base.link, base.lender, *(file.source for file in files)]
    for repo in sorted({source.repo for source in sources if isinstance(source, HubLocation)}):
        blobs = downloads.cache_home() / f"models--{repo.replace('/', '--')}" / "blobs"
        places.append(_Place(Need.DOWNLOAD, downloads.cache_home(), blobs))
    for source in sources:
        if isinstance(source, Link):
            places.append(_Place(Need.DOWNLOAD, links.home(), links.file_of(source).parent))
    return places


def _disk(places: list[_Place]) -> Disk:
    folder = next((place.folder for place in places if place.need not in _CACHED), places[0].folder)
    free = shutil.disk_usage(nearest_existing(folder)).free
    return Disk(folder, (free + _taken_bytes(places)) / GIB, tuple(dict.fromkeys(place.need for place in places)))


def _taken_bytes(places: list[_Place]) -> int:
    taken = 0
    for place in places:
        if place.taken:
            taken += sum(file.stat().st_size for file in files_under(place.taken))
    return taken
