"""Open whatever a job names as its pictures, and read checked photos from it again."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import zipfile
from pathlib import Path

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, nearest_existing
from nbtrain.data import masks
from nbtrain.data.images import buckets, decode, painted_masks
from nbtrain.data.layouts.datasets import SAVED_MARKS, DatasetSource
from nbtrain.data.layouts.folders import FileSource
from nbtrain.data.layouts.names import Namesakes
from nbtrain.data.layouts.trees import Folder, Zip
from nbtrain.data.photos import Companion, Entry, Photo, Source
from nbtrain.settings.job import Job
from nbtrain.settings.validation import did_you_mean


def open_source(location: str, job: Job) -> Source:
    path = Path(location)
    if not path.is_absolute():
        return DatasetSource(location, job)
    if not os.path.exists(path):
        if matches := sorted(path.parent.glob(path.name)) if path.suffix == ".parquet" else []:
            return DatasetSource(location, job, matches)
        parent = nearest_existing(path)
        hint = did_you_mean(path.relative_to(parent).parts[0], os.listdir(parent) if parent.is_dir() else [])
        if location == job.mask_folder:
            raise UserError(f'masks is {path}, which does not exist.{hint} Give a folder, "auto", "alpha" or "off".')
        if location == job.source_folder:
            raise UserError(f"sources is {path}, which does not exist.{hint} Give the folder of the before pictures.")
        raise UserError(f"There are no photos at {path}: it does not exist.{hint} Give a folder, a zip or a data set.")
    if path.suffix == ".parquet" and path.is_file():
        return DatasetSource(location, job, [path])
    if path.is_file() and (
        path.suffix.lower() == ".zip" or (path.suffix.lower() not in decode.SUFFIXES and zipfile.is_zipfile(path))
    ):
        return FileSource(Zip(path), path.stem, job)
    others = [cache_folder(), Path(job.output), painted_masks.folder_of(job), *map(Path, job.places_of_pictures)]
    folder = Folder(path, frozenset(filter(None, others)))
    parquet = sorted(name for name in folder.names if name.endswith(".parquet"))
    found = [path / name for name in folder.names if os.path.splitext(name)[1].lower() in decode.SUFFIXES]
    has_parquet_table = any(name.endswith("metadata.parquet") for name in parquet)
    is_saved = any(mark in folder.names for mark in SAVED_MARKS)
    if has_parquet_table or (not found and (parquet or is_saved)):
        return DatasetSource(location, job, [path / name for name in parquet], sorted(found))
    return FileSource(folder, folder.root.name, job)


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class PhotoReader:
    """Gives the crops that the model sees, opening each source once."""

    def __init__(self, job: Job, resolution: int, size_multiple: int = 8) -> None:
        self.job, self.resolution, self.size_multiple = job, resolution, size_multiple
        self.sources: dict[str, Source] = {}
        self.class_images_among: dict[str, list[Entry]] = {}
        """By the place of the photos that they were listed with."""

    def source(self, location: str) -> Source:
        if location not in self.sources:
            self.sources[location] = open_source(location, self.job)
        return self.sources[location]

    @functools.cached_property
    def painted_masks(self) -> dict[str, tuple[int, int]]:
        """A stamp for each painted or dropped mask, by its photo's digest."""
        return painted_masks.stamps(self.job)

    @functools.cached_property
    def mask_folder(self) -> Namesakes | None:
        """Unless the job's masks lie with its photos."""
        place = self.job.mask_folder
        if place is None or any(place == concept.images for concept in self.job.all_concepts):
            return None
        source = self.source(place)
        if not isinstance(source, FileSource):
            raise UserError(f"masks is {place}, a data set. Give a folder or a zip.")
        return masks.in_folder(source.tree, place)

    def crop(self, photo: Photo) -> Image.Image:
        return buckets.crop(self.decoded(photo).image, photo.bucket, photo.box)

    def source_crop(self, photo: Photo) -> Image.Image:
        """Its source as the model is given it: the same part, at the same size."""
        if photo.degradation:
            return photo.degradation.applied(self.crop(photo)).resize(photo.bucket, Image.Resampling.LANCZOS)
        return buckets.same_crop(self.decoded(photo, photo.source_picture).image, photo.size, photo.bucket, photo.box)

    def mask(self, photo: Photo) -> Image.Image:
        return buckets.crop(masks.weights(self.decoded(photo, photo.mask)), photo.bucket, photo.box)

    def shown(self, photo: Photo) -> Image.Image:
        """The crop, under its mask and after its source."""
        crop = masks.shown_over(self.crop(photo), self.mask(photo)) if photo.mask else self.crop(photo)
        return pictures.side_by_side([self.source_crop(photo), crop]) if photo.is_paired else crop

    def decoded(self, photo: Photo, companion: Companion | None = None) -> decode.Decoded:
        picture = companion or photo
        try:
            data = self.source(picture.source).read(picture.file)
        except (OSError, KeyError):
            data = b""
        if content_digest(data) != picture.digest:
            raise UserError(
                f"{picture.file} in {picture.source} changed or vanished after it was checked. Run the job again."
            )
        left, top, right, bottom = photo.box or (0, 0, 1, 1)
        return decode.decode(data, math.ceil(self.resolution / min(right - left, bottom - top)))
