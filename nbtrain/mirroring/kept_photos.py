"""Keep in a mirrored run a copy of the pictures that lie on the machine's own disk, such as uploads.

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
from nbtrain.migrations import run_files_format_1
from nbtrain.runs import manifest, safe_files
from nbtrain.runs.checksums import Checksum
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record
from nbtrain.runs.safe_files import Say
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.policy import PathKind

_SMALL_BYTES = 2**20
"""A skipped file is left out only above this: in another of the job's folders, its name may be a caption's."""
_NOT_PICTURES = (*TEXT_SUFFIXES, ".toml")
_SET_NAME = re.compile("[0-9a-f]{12}")  # the 3fa94c01be72 in kept-photos/3fa94c01be72/dog


def keep_photos(job: Job, report: Report, say: Say) -> dict[int, str]:
    """Copy the pictures that would be lost with this machine, or repair an earlier copy. Return `kept_photos`."""
    output = Path(job.output)
    unused = _unused_files(report)
    kept = {}
    for index, place in _local_places(job).items():
        if place.is_relative_to(output):
            kept[index] = place.relative_to(output).as_posix()
        elif not hosts.mount_of(place):
            kept[index] = _copy_into_run(place, job, unused, say).relative_to(output).as_posix()
    return kept


def as_local_again(job: Job, record: Record | None) -> Job:
    """Return the job with `images` as an absolute path, if the run's copy shows that it names a folder.

    Once its folder is gone, a path such as data/photos would be read as a Hub id.
    """
    if not job.images or os.path.isabs(job.images):
        return job
    copy = record.kept_photos.get(0, "") if record else ""
    if Path(copy).name != Path(job.images).name:
        return job
    return job.replace(images=os.path.abspath(job.images))


def with_kept_photos(job: Job, record: Record | None, findings: Findings, verified: set[Path] | None = None) -> Job:
    """Return the job with the run's copies in place of any pictures that are gone, as on a fresh machine.

    `verified` has the copies that need no check, and gains those that pass one.
    """
    if verified is None:
        verified = set()
    replacements = {}
    for index, place in _local_places(job).items():
        copy = kept_copy(job, record, index)
        # A place with another name than its copy is a mistake, or holds other photos.
        if not copy or copy == place or copy.name != place.name or _has_pictures(place, job):
            continue
        if copy not in verified:
            _require_intact(copy, place, job)
            verified.add(copy)
        if not _has_pictures(copy, job):  # an empty folder of class images
            if os.path.exists(place) or not copy.is_relative_to(own_folder(job, KEPT_PHOTOS)):
                continue
            copy.mkdir(parents=True, exist_ok=True)
        message = f"There are no pictures at {place}, so the job uses the run's own copy, in {copy}."
        findings.note("kept_photos", "", message, "images")
        replacements[str(place)] = str(copy)
    if not replacements:
        return job

    def replaced(_name: str, kind: PathKind, path: str) -> str:
        if kind.holds_pictures:
            return replacements.get(path, path)
        return path

    return Job(**POLICIES.with_paths(job.given(), replaced))


def kept_copy(job: Job, record: Record | None, index: int = 0) -> Path | None:
    """Return the run's copy of the job's picture folder number `index`, or None if it keeps none."""
    if record is None:
        return None
    output = Path(job.output)
    if index in record.kept_photos:
        return output / record.kept_photos[index]
    return run_files_format_1.kept_photos(output, _local_places(job), index)


def own_folder(job: Job, name: str) -> Path:
    """Return the run's subfolder of that name, or a prefixed one if the user's own pictures are there."""
    folder = Path(job.output, name)
    if folder in _local_places(job).values():
        return folder.with_name(SPARE_PREFIX + name)
    return folder


def _local_places(job: Job) -> dict[int, Path]:
    return {index: Path(place) for index, place in enumerate(job.places_of_pictures) if os.path.isabs(place)}


def _unused_files(report: Report) -> set[str]:
    unused = {file for file, _ in report.skipped}
    for photo in report.photos:
        unused -= {picture.file for picture in (photo, photo.mask, *photo.source_pictures) if picture}
    for class_images in report.own_class_images.values():
        unused -= {photo.file for photo in class_images}
    return unused


def _copy_into_run(place: Path, job: Job, unused: set[str], say: Say) -> Path:
    """Copy a folder or file of pictures into the run, and return the path that stands for it there."""
    output = Path(job.output)
    root, files = _list_files(place, job)
    folder_name = root.name or "photos"  # it is kept, since it may hold repeats or a trigger word
    sources = {}
    for name, file in sorted(files.items()):
        if name not in unused or file.stat().st_size < _SMALL_BYTES:
            sources[f"{folder_name}/{name}"] = file
    checksums = {name: Checksum.of(file) for name, file in sources.items()}

    set_folder = own_folder(job, KEPT_PHOTOS) / _set_name(checksums)
    entry_name = set_folder.relative_to(output).as_posix()
    listed = {f"{entry_name}/{name}": checksum for name, checksum in checksums.items()}
    Entry(run=output, kind="photos", name=entry_name, files=listed).save()
    for name, checksum in checksums.items():
        if not checksum.matches(set_folder / name):
            safe_files.copy_over(output, sources[name], set_folder / name, say)
    return set_folder / folder_name / place.relative_to(root)


def _list_files(place: Path, job: Job) -> tuple[Path, dict[str, Path]]:
    """Return a folder and its files, by name. The job's other places are left out, wherever they are nested."""
    if os.path.exists(place):
        tree = Folder(place, frozenset([Path(job.output), cache_folder(), *_local_places(job).values()]))
        return tree.root, {name: tree.path(name) for name in tree.names if tree.path(name).is_file()}
    if place.suffix == ".parquet":  # a pattern, such as train-*.parquet
        return place.parent, {file.name: file for file in place.parent.glob(place.name)}
    return place.parent, {}


def _has_pictures(place: Path, job: Job) -> bool:
    _, files = _list_files(place, job)
    return any(not name.lower().endswith(_NOT_PICTURES) for name in files)


def _set_name(checksums: dict[str, Checksum]) -> str:
    return digest({name: checksum.sha256 for name, checksum in checksums.items()})[:12]


def _require_intact(copy: Path, place: Path, job: Job) -> None:
    """Raise `UserError` if the run's copy of `place` is damaged. Only one that is named by its hash can be checked."""
    output = Path(job.output)
    set_folder = output.joinpath(*copy.relative_to(output).parts[:2])
    if not set_folder.parent.name.endswith(KEPT_PHOTOS) or not _SET_NAME.fullmatch(set_folder.name):
        return
    entry = next((entry for entry in manifest.read(output) if entry.path == set_folder), None)
    damaged = []
    if entry:
        damaged = [name for name, expected in entry.files.items() if not expected.matches(output / name)]
    else:
        _, files = _list_files(set_folder, job)
        if _set_name({name: Checksum.of(file) for name, file in files.items()}) != set_folder.name:
            damaged = [str(set_folder)]
    if damaged:
        heading = f"There are no pictures at {place}, and the run's own copy is damaged or has not all arrived:"
        raise UserError(
            f"{listing(heading, damaged, most=10)}\nPut the pictures back there, and run the job again.",
            code="damaged_kept_photos",
        )
