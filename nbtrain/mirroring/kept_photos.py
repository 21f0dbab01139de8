"""A mirrored run keeps a copy of pictures that lie on the machine's own disk, such as uploads.

Each set has a folder that is named after its content, and none is ever removed: it may be the only copy.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from nbtrain.core import hosts
from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import cache_folder, digest
from nbtrain.core.findings import Findings
from nbtrain.core.run_folder import KEPT_PHOTOS, SPARE_PREFIX
from nbtrain.data.layouts.trees import TEXT_SUFFIXES, Folder
from nbtrain.data.report import Report
from nbtrain.runs import manifest, placing
from nbtrain.runs.manifest import Entry
from nbtrain.runs.placing import Say
from nbtrain.runs.record import Record
from nbtrain.runs.sums import Sum
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.policy import PathKind

_SMALL_BYTES = 2**20
"""A skipped file is left out only above this: in another of the job's folders, its name may be a caption's."""
_BESIDE_PICTURES = (*TEXT_SUFFIXES, ".toml")


def keep_photos(job: Job, report: Report, say: Say) -> dict[int, str]:
    """Copy what would die with this machine, or mend an earlier copy. Returns the record's `kept_photos`."""
    output, kept = Path(job.output), {}
    used = {photo.file for photos in (report.photos, *report.own_class_images.values()) for photo in photos}
    used |= {one.file for photo in report.photos for one in (photo.mask, photo.source_picture) if one}
    unused = {file for file, _ in report.skipped} - used
    for index, place in _places(job).items():
        if place.is_relative_to(output):
            kept[index] = place.relative_to(output).as_posix()
        elif not hosts.mount_of(place):
            root, files = _files(place, job)
            # The folder's own name goes along, since it may hold repeats or a trigger word.
            sums = {
                f"{root.name or 'photos'}/{name}": Sum.of(file)
                for name, file in sorted(files.items())
                if name not in unused or file.stat().st_size < _SMALL_BYTES
            }
            home = (own_folder(job, KEPT_PHOTOS) / _mark(sums)).relative_to(output).as_posix()
            Entry(run=output, kind="photos", name=home, files={f"{home}/{name}": sums[name] for name in sums}).save()
            for name, expected in sums.items():
                if not expected.is_met_by(output / home / name):
                    placing.copy_over(output, files[name.partition("/")[2]], output / home / name, say)
            kept[index] = Path(home, root.name or "photos", place.relative_to(root)).as_posix()
    return kept


def as_local_again(job: Job, record: Record | None) -> Job:
    """Once its folder is gone, a path such as data/photos reads as a Hub id. The run's copy shows that it is none."""
    copy = Path(record.kept_photos.get(0, "")) if record else Path()
    is_a_path = job.images and not os.path.isabs(job.images) and copy.name == Path(job.images).name
    return job.replace(images=os.path.abspath(job.images or "")) if is_a_path else job


def with_kept_photos(job: Job, record: Record | None, findings: Findings, whole: set[Path] | None = None) -> Job:
    """Where the job's pictures are gone, as on a fresh machine, it takes those that the run keeps.

    A place with another name than its copy is a mistake, or other photos.
    `whole` has the copies that need no check, and gains those that pass one.
    """
    moved, whole = {}, set() if whole is None else whole
    for index, place in _places(job).items():
        copy = kept_copy(job, record, index)
        if copy and copy != place and copy.name == place.name and not _has_pictures(place, job):
            if copy not in whole:
                _require_whole(Path(job.output), copy, place, job)
                whole.add(copy)
            if not _has_pictures(copy, job):  # an empty folder of class images
                if os.path.exists(place) or not copy.is_relative_to(own_folder(job, KEPT_PHOTOS)):
                    continue
                copy.mkdir(parents=True, exist_ok=True)
            message = f"There are no pictures at {place}, so the job uses the run's own copy, in {copy}."
            findings.note("kept_photos", "", message, "images")
            moved[str(place)] = str(copy)

    def relocated(_name: str, kind: PathKind, path: str) -> str:
        return moved.get(path, path) if kind.holds_pictures else path

    return Job(**POLICIES.with_paths(job.given(), relocated)) if moved else job


def kept_copy(job: Job, record: Record | None, index: int = 0) -> Path | None:
    output = Path(job.output)
    if record is None:
        return None
    if index in record.kept_photos:
        return output / record.kept_photos[index]
    # Format 1 numbered its copies, and left a nested folder inside the outer one's.
    places = _places(job)
    copies = [
        output / KEPT_PHOTOS / str(number) / outer.name / places[index].relative_to(outer)
        for number, outer in sorted(places.items(), key=lambda item: len(item[1].parts))
        if index in places and places[index].is_relative_to(outer)
    ]
    return next(filter(os.path.exists, copies), None)


def own_folder(job: Job, name: str) -> Path:
    """The run's folder of that name, or a spare one if the user's own pictures are there."""
    folder = Path(job.output, name)
    return folder.with_name(SPARE_PREFIX + name) if folder in _places(job).values() else folder


def _places(job: Job) -> dict[int, Path]:
    return {index: Path(place) for index, place in enumerate(job.places_of_pictures) if os.path.isabs(place)}


def _files(place: Path, job: Job) -> tuple[Path, dict[str, Path]]:
    """Return a folder and its files, by name. The job's other places are left out, wherever they are nested."""
    if not os.path.exists(place):
        matches = place.parent.glob(place.name) if place.suffix == ".parquet" else []
        return place.parent, {file.name: file for file in matches}
    tree = Folder(place, frozenset([Path(job.output), cache_folder(), *_places(job).values()]))
    return tree.root, {name: tree.path(name) for name in tree.names if tree.path(name).is_file()}


def _has_pictures(place: Path, job: Job) -> bool:
    return any(not name.lower().endswith(_BESIDE_PICTURES) for name in _files(place, job)[1])


def _mark(sums: dict[str, Sum]) -> str:
    return digest({name: one.sha256 for name, one in sums.items()})[:12]


def _require_whole(output: Path, copy: Path, place: Path, job: Job) -> None:
    home = output.joinpath(*copy.relative_to(output).parts[:2])
    if not (home.parent.name.endswith(KEPT_PHOTOS) and re.fullmatch("[0-9a-f]{12}", home.name)):
        return
    entry = next((entry for entry in manifest.read(output) if entry.path == home), None)
    if entry:
        damaged = [name for name, expected in entry.files.items() if not expected.is_met_by(output / name)]
    else:
        found = {name: Sum.of(file) for name, file in _files(home, job)[1].items()}
        damaged = [] if _mark(found) == home.name else [str(home)]
    if damaged:
        heading = f"There are no pictures at {place}, and the run's own copy is damaged or has not all arrived:"
        raise UserError(f"{listing(heading, damaged, most=10)}\nPut the pictures back there, and run the job again.")
