"""Read a job's files: list the photos with their own captions, and decode each one.

This is the slow half of reading a data set. `training_set` does the quick half, which follows every edit of a caption.
"""

from __future__ import annotations

import functools
import math
import os
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.findings import Finding, Findings
from nbtrain.core.run_folder import MANIFEST
from nbtrain.data import listing, reading
from nbtrain.data.captions import model_captions
from nbtrain.data.captions.model_captions import Written
from nbtrain.data.images import painted_masks
from nbtrain.data.images.decode import PhotoError
from nbtrain.data.images.duplicates import find_duplicates, signature
from nbtrain.data.masks import auto_mask_file
from nbtrain.data.photos import Entry, Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.data.tokens import cut_off_remarks
from nbtrain.models.base import Base
from nbtrain.settings.job import POLICIES, Concept, Job
from nbtrain.settings.limits import MOST_PHOTOS_IN_AN_EPOCH

OnProgress = Callable[[int, int], None]
_THUMBNAIL_SIDE = 200
_SCANS_KEPT = 8
_MOST_FOLDERS = 10_000
_ALSO_READ = {"class_images", "num_class_images", "generate_class_images", "repeats", "caption_tokens"}
_DECIDE_A_SCAN = ({*POLICIES.where(lambda policy: policy.photos)} | _ALSO_READ) - {"captions", "excluded"}


@dataclass(frozen=True)
class Picture:
    """What decoding one photo gave. `photo` has no captions yet, and is None if the file cannot be used."""

    photo: Photo | None = None
    findings: tuple[Finding, ...] = ()
    signature: bytes = b""
    thumbnail: str = ""
    is_pending: bool = False
    """It has yet to be decoded."""
    digest: str = ""
    painted: object = None
    """The stamp of the painted mask that it was decoded with. For an unusable picture, those of all painted masks."""

    @property
    def awaits_mask(self) -> bool:
        return bool(self.photo and self.photo.has_auto_mask and not self.photo.mask)


_PENDING = Picture(is_pending=True)


@dataclass(eq=False)
class ScannedPhoto:
    concept: Concept
    concept_number: int
    entry: Entry
    picture: Picture
    among_captioned: bool
    name: str
    """Its name in `captions` and `excluded`. That has its concept's number if another concept has such a file too."""
    model_caption: Written | None = None
    duplicate_of: ScannedPhoto | None = None

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """All that `captions` may call it: in its own concept alone, and in all."""
        names = [f"{self.concept_number}:{self.entry.file}", self.entry.file]
        # A Mac stores an accent apart from its letter, and nobody types it so.
        as_typed = [unicodedata.normalize("NFC", name) for name in names]
        return tuple(dict.fromkeys(names + as_typed))

    @functools.cached_property
    def names_to_exclude(self) -> tuple[str, ...]:
        """A pair also goes by its source's name."""
        if not self.entry.before:
            return self.names
        source = self.entry.before[1]
        return *self.names, f"{self.concept_number}:{source}", source

    def is_among(self, excluded: Collection[str]) -> bool:
        return bool(excluded) and any(name in excluded for name in self.names_to_exclude)


@dataclass
class Scan:
    reader: PhotoReader
    cut_off_remark: Callable[[str], str]
    photos: list[ScannedPhoto] = field(default_factory=list)
    class_images: dict[str, list[Photo]] = field(default_factory=dict)
    """The user's own, by class prompt."""
    findings: Findings = field(default_factory=Findings)
    """Those that are not about one photo."""
    is_whole: bool = True
    """False if one of the job's places could not be listed."""
    captioned: dict[ScannedPhoto, Any] = field(default_factory=dict)
    """For `training_set`, which remembers here what it made of each photo."""
    pending: dict[ScannedPhoto, object] = field(default_factory=dict)
    """The photos that have yet to be decoded, each with its key in the scanner's memory."""
    model_captions: dict[str, Written] = field(default_factory=dict)

    @classmethod
    def of_nothing(cls, job: Job, base: Base) -> Scan:
        """Return the scan of a job whose photos are not looked at."""
        reader = PhotoReader(job, job.resolution or base.resolution, base.size_multiple)
        return cls(reader, lambda caption: "", is_whole=False)


class Scanner:
    """Scans jobs, and remembers what it found, so that a file is decoded only once."""

    def __init__(self, on_progress: OnProgress = lambda done, total: None, makes_thumbnails: bool = False) -> None:
        self.on_progress = on_progress
        self.makes_thumbnails = makes_thumbnails
        self.seconds_left = math.inf
        """How much longer it may work. Photos that it has no time for stay pending, until a later `scan`."""
        self._scans: dict[str, tuple[object, Scan]] = {}
        self._current: set[str] = set()
        self._pictures: dict[object, Picture] = {}

    def look_again(self) -> None:
        """Have the next scans look at the disk. Until then they take it to be as it was."""
        self._current.clear()

    def scan(self, job: Job, base: Base) -> Scan:
        """`job` has absolute paths. Whatever is wrong with its files is among the scan's findings."""
        deadline = time.monotonic() + self.seconds_left
        settings = job.model_dump(include=_DECIDE_A_SCAN)
        key = repr([settings, job.degrade and job.seed, model_captions.file_of(job), base.resolution, base.folder])
        if key not in self._current:
            state = _state_of_the_disk(job)
            if key not in self._scans or self._scans[key][0] != state:
                self._keep(key, state, self._read(job, base))
            self._current.add(key)
        scan = self._scans[key][1]
        while scan.pending and time.monotonic() < deadline:
            self._decode_pending(scan, next(iter(scan.pending)))
        self.seconds_left = deadline - time.monotonic()
        return scan

    def decode_now(self, photos: Collection[ScannedPhoto]) -> None:
        """Decode those of these photos that are pending, whatever time is left."""
        for _, scan in self._scans.values():
            for photo in photos:
                if photo in scan.pending:
                    self._decode_pending(scan, photo)

    def _decode_pending(self, scan: Scan, photo: ScannedPhoto) -> None:
        key = scan.pending[photo]
        if key not in self._pictures:  # another scan may have come to it first
            self._pictures[key] = self._decode(scan.reader, photo.concept, photo.entry)
        photo.picture = self._pictures[key]
        photo.model_caption = scan.model_captions.get(photo.picture.digest)
        scan.captioned.pop(photo, None)
        del scan.pending[photo]
        if not scan.pending:
            _compare_photos(scan)
        self.on_progress(len(scan.photos) - len(scan.pending), len(scan.photos))

    def _keep(self, key: str, state: object, scan: Scan) -> None:
        self._scans.pop(key, None)
        self._scans[key] = state, scan
        for old in list(self._scans)[:-_SCANS_KEPT]:
            del self._scans[old]
            self._current.discard(old)
        in_use = {id(one.picture) for _, kept in self._scans.values() for one in kept.photos}
        self._pictures = {key: picture for key, picture in self._pictures.items() if id(picture) in in_use}

    def _read(self, job: Job, base: Base) -> Scan:
        reader = PhotoReader(job, job.resolution or base.resolution, base.size_multiple)
        scan = Scan(reader, functools.cache(cut_off_remarks(base, job)))
        try:
            scan.model_captions = model_captions.read(job)
            self._list_photos(scan)
            _tell_apart(scan.photos)
            if not scan.pending:
                _compare_photos(scan)
            for concept in job.all_concepts:
                if concept.class_prompt and concept.class_prompt not in scan.class_images:
                    scan.class_images[concept.class_prompt] = listing.read_class_images(reader, concept, scan.findings)
        except UserError as error:
            scan.findings += error.as_findings("no_photos", "images")
            scan.is_whole = False
        return scan

    def _list_photos(self, scan: Scan) -> None:
        concepts = scan.reader.job.all_concepts
        listed = [(concept, listing.list_photos(scan.reader, concept, scan.findings)) for concept in concepts]
        in_epoch = sum(entry.repeats * concept.repeats for concept, entries in listed for entry in entries)
        if in_epoch > MOST_PHOTOS_IN_AN_EPOCH:
            message = (
                f"With their repeats, the photos are over the limit of {MOST_PHOTOS_IN_AN_EPOCH:,} in one epoch. Lower"
                " repeats, and raise steps to train longer."
            )
            raise UserError.about("repeats", message)
        for number, (concept, entries) in enumerate(listed, 1):
            among_captioned = any(entry.caption for entry in entries)
            for entry in entries:
                key = _key_of(scan.reader, concept, entry)
                if key in self._pictures and _has_another_mask(self._pictures[key], scan.reader):
                    del self._pictures[key]
                picture = self._pictures.get(key, _PENDING)
                photo = ScannedPhoto(concept, number, entry, picture, among_captioned, entry.file)
                photo.model_caption = scan.model_captions.get(picture.digest)
                scan.photos.append(photo)
                if picture.is_pending:
                    scan.pending[photo] = key

    def _decode(self, reader: PhotoReader, concept: Concept, entry: Entry) -> Picture:
        try:
            seen = reading.read_photo(reader, concept.images, entry)
        except PhotoError as error:
            findings = Findings()
            findings.error("unusable_picture", entry.file, str(error))
            return Picture(findings=tuple(findings), painted=reader.painted_masks)
        thumbnail = ""
        if self.makes_thumbnails:
            # A close crop needs more of its pixels.
            shown = reader.shown(seen.photo) if seen.photo.box or seen.photo.is_paired else seen.shown()
            thumbnail = pictures.thumbnail_url(shown, _THUMBNAIL_SIDE)
        digest = seen.photo.digest
        painted = reader.painted_masks.get(digest)
        return Picture(
            seen.photo, tuple(seen.findings), signature(seen.image), thumbnail, digest=digest, painted=painted
        )


def _compare_photos(scan: Scan) -> None:
    """Do what needs every photo decoded: mark the duplicates, and look for another run's captions."""
    whole = [one for one in scan.photos if one.picture.photo]
    for later, first in find_duplicates([one.picture.signature for one in whole]):
        whole[later].duplicate_of = whole[first]
    uncaptioned = {one.picture.digest for one in whole if not one.entry.captions}
    model_captions.ask_about_other_runs(scan.reader.job, uncaptioned, scan.findings)


def _tell_apart(photos: list[ScannedPhoto]) -> None:
    """Give namesakes in different concepts a name of their own."""
    counts = Counter(one.name for one in photos)
    for one in photos:
        if counts[one.entry.file] > 1:
            one.name = one.names[0]


def _has_another_mask(picture: Picture, reader: PhotoReader) -> bool:
    """Return whether a mask has been found, painted or reset since the picture was decoded."""
    if not picture.photo:
        return picture.painted != reader.painted_masks
    if picture.painted != reader.painted_masks.get(picture.digest):
        return True
    return picture.awaits_mask and auto_mask_file(picture.digest).exists()


def _key_of(reader: PhotoReader, concept: Concept, entry: Entry) -> object:
    """Return all that decides what decoding this photo gives."""
    job = reader.job
    companions = [reading.mask_place(reader, concept.images, entry), reading.source_place(concept.images, entry)]
    files = [(concept.images, entry.file), *filter(None, companions)]
    return (
        *((file, _stamp(*file)) for file in files),
        reader.resolution,
        reader.size_multiple,
        job.buckets,
        job.image_column,
        job.split,
        job.masks,
        job.crop_to_subject,
        job.has_pairs,
        job.degrade and (job.degrade, job.degrade_blur, job.degrade_noise, job.degrade_jpeg, job.seed),
    )


def _state_of_the_disk(job: Job) -> object:
    """Return something that changes whenever one of the job's files does."""
    made = [model_captions.file_of(job)]
    if job.masks == "auto":
        made.append(auto_mask_file("").parent)
    return [*map(_stamps, job.places_of_pictures), *(_stamp(str(place)) for place in made), painted_masks.stamps(job)]


def _stamp(place: str, file: str = "") -> tuple[int, ...]:
    """Return the size and times of the file, or else of the zip or data set that holds it."""
    for path in (os.path.join(place, file), place):
        with suppress(OSError, ValueError):
            stat = os.stat(path)
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


def _stamps(place: str) -> object:
    if not os.path.isdir(place):
        return _stamp(place)
    found = {}
    for parent, folders, files in os.walk(place):
        # A run among the photos changes all the time, and is no part of them.
        folders[:] = [name for name in folders if not Path(parent, name, MANIFEST).exists() and name[0] != "."]
        found[parent] = [(name, _stamp(parent, name)) for name in files]
        if len(found) > _MOST_FOLDERS:  # no folder of photos, as the scan will say
            break
    return found
