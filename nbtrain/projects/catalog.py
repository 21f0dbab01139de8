"""`Catalog`: a job's photos one by one, good or bad. Each file is decoded once, and captions are judged on demand."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.job import POLICIES, Concept, Job
from nbtrain.core.run_folder import RECORD
from nbtrain.data import check, model_captions, reading
from nbtrain.data.captions import cut_off_remarks
from nbtrain.data.decode import PhotoError
from nbtrain.data.duplicates import find_duplicates, signature
from nbtrain.data.final_captions import Chosen, choose, is_excluded, names_of
from nbtrain.data.masks import auto_mask_file
from nbtrain.data.model_captions import Written
from nbtrain.data.photos import Entry, Findings, Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.models.base import Base

THUMBNAIL = 200
_NEEDS_A_SCAN = {*POLICIES.where(lambda policy: policy.photos), "class_images", "num_class_images", "repeats"}
_NEEDS_A_SCAN = (_NEEDS_A_SCAN | {"generate_class_images", "caption_tokens"}) - {"captions", "excluded"}


@dataclass(frozen=True)
class Look:
    """What decoding a file gave."""

    photo: Photo | None = None
    thumbnail: str = ""
    signature: bytes = b""
    error: str = ""
    warnings: tuple[str, ...] = ()
    """About the picture, whatever its caption."""

    @property
    def awaits_mask(self) -> bool:
        return bool(self.photo and self.photo.has_auto_mask and not self.photo.mask)


@dataclass
class Tile:
    concept: Concept
    concept_number: int
    entry: Entry
    """With the captions that the photo's own files give it."""
    look: Look
    among_captioned: bool
    file: str
    """Its name in `captions` and `excluded`, which has its concept's number if another has such a file too."""
    by_model: Written | None = None
    duplicate_of: str = ""
    _last: tuple[object, Chosen, Photo | None] | None = None

    def is_in(self, names: Collection[str]) -> bool:
        return bool(names) and is_excluded(self.entry, self.concept_number, names)

    def chosen(self, job: Job) -> Chosen:
        return self._current(job)[1]

    def caption(self, job: Job) -> str:
        """One on each line."""
        return "\n".join(self.chosen(job).texts)

    def photo(self, job: Job) -> Photo | None:
        return self._current(job)[2]

    def _current(self, job: Job) -> tuple[object, Chosen, Photo | None]:
        """Made anew only after an edit, since this is asked of thousands at every one."""
        edits = [job.captions.get(name) for name in names_of(self.entry.file, self.concept_number)]
        if self._last is None or edits != self._last[0]:
            chosen = choose(job, self.concept, self.concept_number, self.entry, self.by_model)
            self._last = edits, chosen, self.look.photo and chosen.given_to(self.look.photo, self.entry, self.concept)
        return self._last


class Catalog:
    def __init__(self, on_progress: check.OnProgress = lambda done, total: None) -> None:
        self.on_progress = on_progress
        self.tiles: list[Tile] = []
        self.class_images: dict[str, list[Photo]] = {}
        self.findings = Findings()
        """Whatever is not about one photo."""
        self.problem = ""
        self._scanned: Any = None
        self._looks: dict[Any, Look] = {}
        self._cut_off: Callable[[str], str] = lambda caption: ""

    def clear(self) -> None:
        self.tiles, self.class_images, self.findings, self.problem, self._scanned = [], {}, Findings(), "", None

    def follow(self, job: Job, base: Base) -> bool:
        """Scan again if the files or the settings have changed, and say whether they had."""
        made = (model_captions.file_of(job), auto_mask_file("").parent if job.masks == "auto" else "")
        stamps = [*map(_stamps, job.places_of_pictures), *(_stamp(str(place)) for place in made)]
        state = (job.model_dump(include=_NEEDS_A_SCAN), job.degrade and job.seed, stamps)
        if state == self._scanned:
            return False
        self.clear()
        try:
            self._scan(job, base)
        except UserError as error:
            self.problem = str(error)
        self._scanned = state
        return True

    def judge(self, tile: Tile, job: Job, excluded: set[str]) -> tuple[list[str], list[str]]:
        """A photo's errors and its warnings."""
        chosen = tile.chosen(job)
        fault, warnings = chosen.error(job), list(tile.look.warnings)
        if not fault:
            warnings += [chosen.warning(tile.among_captioned), next(filter(None, map(self._cut_off, chosen.texts)), "")]
        is_duplicate = tile.duplicate_of and tile.duplicate_of not in excluded
        warnings += [f"is a duplicate of {tile.duplicate_of}"] if is_duplicate else []
        return list(filter(None, [tile.look.error, fault])), list(filter(None, warnings))

    def photos(self, job: Job) -> list[Photo]:
        """Those that would be trained on, as `check` gives them."""
        excluded = set(job.excluded)
        return [photo for tile in self.tiles if not tile.is_in(excluded) and (photo := tile.photo(job))]

    def _scan(self, job: Job, base: Base) -> None:
        reader, looks = PhotoReader(job, job.resolution or base.resolution, base.size_multiple), dict[Any, Look]()
        self._cut_off, written = functools.cache(cut_off_remarks(base, job)), model_captions.read(job)
        for number, concept in enumerate(job.all_concepts, 1):
            entries = check.list_entries(reader, concept, self.findings)
            among_captioned = any(entry.caption for entry in entries)
            for done, entry in enumerate(entries):
                companions = [
                    reading.mask_place(reader, concept.images, entry),
                    reading.source_place(concept.images, entry),
                ]
                files = [(concept.images, entry.file), *filter(None, companions)]
                key = (*((file, _stamp(*file)) for file in files), _cropping(reader))
                if key not in self._looks or _has_got_its_mask(self._looks[key]):
                    self.on_progress(done, len(entries))
                    self._looks[key] = _look(reader, concept, entry)
                looks[key] = look = self._looks[key]
                by_model = written.get(look.photo.digest) if look.photo else None
                self.tiles.append(Tile(concept, number, entry, look, among_captioned, entry.file, by_model))
        self._looks, counts = looks, Counter(tile.file for tile in self.tiles)
        for tile in [tile for tile in self.tiles if counts[tile.file] > 1]:
            tile.file = names_of(tile.file, tile.concept_number)[0]
        whole = [tile for tile in self.tiles if tile.look.photo]
        for later, first in find_duplicates([tile.look.signature for tile in whole]):
            whole[later].duplicate_of = whole[first].file
        for concept in job.all_concepts:
            if concept.class_prompt and concept.class_prompt not in self.class_images:
                self.class_images[concept.class_prompt] = check.read_class_images(reader, concept, self.findings)


def _look(reader: PhotoReader, concept: Concept, entry: Entry) -> Look:
    try:
        seen = reading.read_photo(reader, concept.images, entry)
    except PhotoError as error:
        return Look(error=str(error))
    # A close crop needs more of its pixels.
    shown = reader.shown(seen.photo) if seen.photo.box or seen.photo.is_paired else seen.shown()
    return Look(
        seen.photo, pictures.thumbnail_url(shown, THUMBNAIL), signature(seen.image), warnings=tuple(seen.warnings)
    )


def _has_got_its_mask(look: Look) -> bool:
    return bool(look.photo and look.awaits_mask and auto_mask_file(look.photo.digest).exists())


def _cropping(reader: PhotoReader) -> tuple[object, ...]:
    job = reader.job
    return (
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


def _stamp(place: str, file: str = "") -> tuple[int, ...]:
    """Of the file, or else of the zip or data set that holds it."""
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
        folders[:] = [name for name in folders if not Path(parent, name, RECORD).exists() and name[0] != "."]
        found[parent] = [(name, _stamp(parent, name)) for name in files]
        if len(found) > 10_000:  # no folder of photos, as the scan will say
            break
    return found
