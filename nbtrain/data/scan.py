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
from nbtrain.data.tokens import cut_off_checker
from nbtrain.models.base import Base
from nbtrain.settings.job import POLICIES, Concept, Job
from nbtrain.settings.limits import MOST_PHOTOS_IN_AN_EPOCH

OnProgress = Callable[[int, int], None]
_THUMBNAIL_SIDE = 200
_SCANS_KEPT = 8
_MAX_FOLDERS = 10_000
_OTHER_SCAN_SETTINGS = {"class_images", "num_class_images", "generate_class_images", "repeats", "caption_tokens"}
_PHOTO_SETTINGS = set(POLICIES.where(lambda policy: policy.photos))
_SCAN_SETTINGS = (_PHOTO_SETTINGS | _OTHER_SCAN_SETTINGS) - {"captions", "excluded"}
"""The settings whose change calls for a new scan."""


@dataclass(frozen=True)
class Picture:
    """What decoding one photo gave. `photo` has no captions yet, and is None if the file cannot be used."""

    photo: Photo | None = None
    findings: tuple[Finding, ...] = ()
    signature: bytes = b""
    thumbnail: str = ""
    is_pending: bool = False
    """Whether it has yet to be decoded."""
    digest: str = ""
    painted: object = None
    """The stamp of the painted mask that it was decoded with. For an unusable picture, those of all painted masks."""

    @property
    def awaits_mask(self) -> bool:
        """Return whether a model has yet to find its mask."""
        return bool(self.photo and self.photo.has_auto_mask and not self.photo.mask)


_PENDING = Picture(is_pending=True)


@dataclass(eq=False)
class ScannedPhoto:
    """One listed photo of one concept, with the result of decoding it."""

    concept: Concept
    concept_number: int
    entry: Entry
    picture: Picture
    among_captioned: bool
    """Whether any photo of its concept has a caption."""
    name: str
    """Its name in `captions` and `excluded`. That has its concept's number if another concept has such a file too."""
    model_caption: Written | None = None
    duplicate_of: ScannedPhoto | None = None

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Return the names that `captions` may call it: "1:a.png" for its concept alone, and "a.png" for all."""
        names = [f"{self.concept_number}:{self.entry.file}", self.entry.file]
        # A Mac stores an accent apart from its letter, and nobody types it so.
        as_typed = [unicodedata.normalize("NFC", name) for name in names]
        return tuple(dict.fromkeys(names + as_typed))

    @functools.cached_property
    def names_to_exclude(self) -> tuple[str, ...]:
        """Return the names that `excluded` may call it. A pair also goes by its source's name."""
        if not self.entry.before:
            return self.names
        source = self.entry.before[1]
        return *self.names, f"{self.concept_number}:{source}", source

    def is_among(self, excluded: Collection[str]) -> bool:
        """Return whether any of its names is in `excluded`."""
        if not excluded:
            return False
        return any(name in excluded for name in self.names_to_exclude)


@dataclass
class Scan:
    """All that was found in a job's files, before its `captions` and `excluded` are applied."""

    reader: PhotoReader
    cut_off_warning: Callable[[str], str]
    """Gives the warning for a caption that is too long, or an empty string."""
    photos: list[ScannedPhoto] = field(default_factory=list)
    class_images: dict[str, list[Photo]] = field(default_factory=dict)
    """The user's own class images, by class prompt."""
    findings: Findings = field(default_factory=Findings)
    """The findings from listing the files. Those from decoding a photo are in its `picture`."""
    is_whole: bool = True
    """False if one of the job's folders, zips or data sets could not be listed."""
    item_cache: dict[ScannedPhoto, Any] = field(default_factory=dict)
    """Where `training_set` caches the `Item` that it made of each photo."""
    pending: dict[ScannedPhoto, object] = field(default_factory=dict)
    """The photos that have yet to be decoded, each with its key in the scanner's cache."""
    model_captions: dict[str, Written] = field(default_factory=dict)

    @classmethod
    def of_nothing(cls, job: Job, base: Base) -> Scan:
        """Return the scan of a job whose photos are not looked at."""
        reader = PhotoReader(job, job.resolution or base.resolution, base.size_multiple)
        return cls(reader, lambda caption: "", is_whole=False)


@dataclass(frozen=True)
class _CachedScan:
    disk_state: object
    scan: Scan


class Scanner:
    """Scans jobs, and caches the results, so that a file is decoded only once."""

    def __init__(self, on_progress: OnProgress = lambda done, total: None, makes_thumbnails: bool = False) -> None:
        self.on_progress = on_progress
        self.makes_thumbnails = makes_thumbnails
        self.seconds_left = math.inf
        """How much longer it may work. Photos that it has no time for stay pending, until a later `scan`."""
        self._scans: dict[str, _CachedScan] = {}
        """The latest scans, oldest first, by the settings that they were made with."""
        self._up_to_date: set[str] = set()
        """The keys of the scans that have been compared with the disk since `look_again`."""
        self._pictures: dict[object, Picture] = {}

    def look_again(self) -> None:
        """Make the next scans check the disk for changes. Until this is called, they assume that there are none."""
        self._up_to_date.clear()

    def scan(self, job: Job, base: Base) -> Scan:
        """Return the scan of a job with absolute paths. Whatever is wrong with its files is among the findings."""
        deadline = time.monotonic() + self.seconds_left
        settings = job.model_dump(include=_SCAN_SETTINGS)
        key = repr([settings, _degradation_settings(job), model_captions.file_of(job), base.resolution, base.folder])
        if key not in self._up_to_date:
            disk_state = _disk_state(job)
            if key not in self._scans or self._scans[key].disk_state != disk_state:
                self._cache(key, _CachedScan(disk_state, self._read(job, base)))
            self._up_to_date.add(key)
        scan = self._scans[key].scan
        while scan.pending and time.monotonic() < deadline:
            self._decode_pending(scan, next(iter(scan.pending)))
        self.seconds_left = deadline - time.monotonic()
        return scan

    def decode_now(self, photos: Collection[ScannedPhoto]) -> None:
        """Decode those of these photos that are pending, whatever time is left."""
        for cached in self._scans.values():
            for photo in photos:
                if photo in cached.scan.pending:
                    self._decode_pending(cached.scan, photo)

    def _decode_pending(self, scan: Scan, photo: ScannedPhoto) -> None:
        key = scan.pending[photo]
        if key not in self._pictures:  # another scan may have come to it first
            self._pictures[key] = self._decode(scan.reader, photo.concept, photo.entry)
        photo.picture = self._pictures[key]
        photo.model_caption = scan.model_captions.get(photo.picture.digest)
        scan.item_cache.pop(photo, None)
        del scan.pending[photo]
        if not scan.pending:
            _compare_photos(scan)
        self.on_progress(len(scan.photos) - len(scan.pending), len(scan.photos))

    def _cache(self, key: str, new: _CachedScan) -> None:
        """Store a scan, and drop the oldest ones and the pictures that no scan uses."""
        self._scans.pop(key, None)
        self._scans[key] = new
        for old_key in list(self._scans)[:-_SCANS_KEPT]:
            del self._scans[old_key]
            self._up_to_date.discard(old_key)
        in_use = {id(photo.picture) for cached in self._scans.values() for photo in cached.scan.photos}
        self._pictures = {key: picture for key, picture in self._pictures.items() if id(picture) in in_use}

    def _read(self, job: Job, base: Base) -> Scan:
        """Return a new scan, in which the photos that are not in the cache are pending."""
        reader = PhotoReader(job, job.resolution or base.resolution, base.size_multiple)
        scan = Scan(reader, functools.cache(cut_off_checker(base, job)))
        try:
            scan.model_captions = model_captions.read(job)
            self._list_photos(scan)
            _make_names_unique(scan.photos)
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
        in_epoch = 0
        for concept, entries in listed:
            in_epoch += concept.repeats * sum(entry.repeats for entry in entries)
        if in_epoch > MOST_PHOTOS_IN_AN_EPOCH:
            message = (
                f"With their repeats, the photos are over the limit of {MOST_PHOTOS_IN_AN_EPOCH:,} in one epoch. Lower"
                " repeats, and raise steps to train longer."
            )
            raise UserError.about("repeats", message)
        for number, (concept, entries) in enumerate(listed, 1):
            among_captioned = any(entry.caption for entry in entries)
            for entry in entries:
                key = _picture_key(scan.reader, concept, entry)
                if key in self._pictures and _mask_has_changed(self._pictures[key], scan.reader):
                    del self._pictures[key]
                picture = self._pictures.get(key, _PENDING)
                photo = ScannedPhoto(concept, number, entry, picture, among_captioned, entry.file)
                photo.model_caption = scan.model_captions.get(picture.digest)
                scan.photos.append(photo)
                if picture.is_pending:
                    scan.pending[photo] = key

    def _decode(self, reader: PhotoReader, concept: Concept, entry: Entry) -> Picture:
        try:
            loaded = reading.read_photo(reader, concept.images, entry)
        except PhotoError as error:
            findings = Findings()
            findings.error("unusable_picture", entry.file, str(error))
            return Picture(findings=tuple(findings), painted=reader.painted_masks)
        photo = loaded.photo
        thumbnail = ""
        if self.makes_thumbnails:
            # A close crop needs more pixels than were kept, and a pair needs its source.
            must_read_again = photo.box or photo.is_paired
            shown = reader.shown(photo) if must_read_again else loaded.shown()
            thumbnail = pictures.thumbnail_url(shown, _THUMBNAIL_SIDE)
        return Picture(
            photo,
            tuple(loaded.findings),
            signature(loaded.image),
            thumbnail,
            digest=photo.digest,
            painted=reader.painted_masks.get(photo.digest),
        )


def _compare_photos(scan: Scan) -> None:
    """Do what needs every photo decoded: mark the duplicates, and look for another run's captions."""
    usable = [photo for photo in scan.photos if photo.picture.photo]
    for later, first in find_duplicates([photo.picture.signature for photo in usable]):
        usable[later].duplicate_of = usable[first]
    uncaptioned = {photo.picture.digest for photo in usable if not photo.entry.captions}
    model_captions.ask_about_other_runs(scan.reader.job, uncaptioned, scan.findings)


def _make_names_unique(photos: list[ScannedPhoto]) -> None:
    """Put the concept's number before the name of each photo that shares it with another concept's."""
    counts = Counter(photo.name for photo in photos)
    for photo in photos:
        if counts[photo.entry.file] > 1:
            photo.name = photo.names[0]


def _mask_has_changed(picture: Picture, reader: PhotoReader) -> bool:
    """Return whether a mask has been found, painted or reset since the picture was decoded."""
    if not picture.photo:
        return picture.painted != reader.painted_masks
    if picture.painted != reader.painted_masks.get(picture.digest):
        return True
    return picture.awaits_mask and auto_mask_file(picture.digest).exists()


def _picture_key(reader: PhotoReader, concept: Concept, entry: Entry) -> object:
    """Return a cache key that holds every file and setting that decoding this photo depends on."""
    job = reader.job
    companions = [reading.mask_place(reader, concept.images, entry), reading.source_place(concept.images, entry)]
    companions += reading.reference_places(concept.images, entry)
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
        job.objective.takes_source,
        tuple(job.further_sources),
        _degradation_settings(job),
    )


def _degradation_settings(job: Job) -> object:
    """Return the settings that degraded sources depend on. Without `degrade`, a new seed changes no scan."""
    if not job.degrade:
        return None
    return job.degrade, job.degrade_blur, job.degrade_noise, job.degrade_jpeg, job.seed


def _disk_state(job: Job) -> object:
    """Return a value that changes whenever one of the job's files does."""
    state = [_stamps_below(place) for place in job.places_of_pictures]
    state.append(_stamp(str(model_captions.file_of(job))))
    if job.masks == "auto":
        state.append(_stamp(str(auto_mask_file("").parent)))
    state.append(painted_masks.stamps(job))
    return state


def _stamp(place: str, file: str = "") -> tuple[int, ...]:
    """Return the size and times of the file, or else of the zip or data set that holds it."""
    for path in (os.path.join(place, file), place):
        with suppress(OSError, ValueError):
            stat = os.stat(path)
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


def _stamps_below(place: str) -> object:
    """Return the stamps of all files in a folder, or the one stamp of a zip."""
    if not os.path.isdir(place):
        return _stamp(place)
    found = {}
    for parent, folders, files in os.walk(place):
        # A run among the photos changes all the time, and is no part of them.
        visible = [name for name in folders if not name.startswith(".")]
        folders[:] = [name for name in visible if not Path(parent, name, MANIFEST).exists()]
        found[parent] = [(name, _stamp(parent, name)) for name in files]
        if len(found) > _MAX_FOLDERS:  # this is no folder of photos, and listing it will say so
            break
    return found
