"""Open the folders, zips and data sets that a job names, and read crops of checked photos from them."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import zipfile
from pathlib import Path

from PIL import Image, ImageOps

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, nearest_existing
from nbtrain.data import masks
from nbtrain.data.images import buckets, decode, painted_masks
from nbtrain.data.layouts.datasets import SAVED_MARKS, DatasetSource
from nbtrain.data.layouts.folders import FileSource
from nbtrain.data.layouts.names import StemIndex, extension
from nbtrain.data.layouts.trees import Folder, Zip
from nbtrain.data.photos import Companion, Entry, Photo, Source
from nbtrain.settings.job import Job
from nbtrain.settings.validation import did_you_mean


def open_source(location: str, job: Job) -> Source:
    """Open a location, which is an absolute path or a Hub data set. Raises `UserError` if it is not there."""
    path = Path(location)
    if not path.is_absolute():
        return DatasetSource(location, job)
    if not os.path.exists(path):
        if path.suffix == ".parquet":  # it may be a pattern, such as train-*.parquet
            matches = sorted(path.parent.glob(path.name))
            if matches:
                return DatasetSource(location, job, matches)
        raise UserError(_why_missing(location, job))
    if path.is_file():
        if path.suffix == ".parquet":
            return DatasetSource(location, job, [path])
        suffix = path.suffix.lower()
        if suffix == ".zip" or (suffix not in decode.SUFFIXES and zipfile.is_zipfile(path)):
            return FileSource(Zip(path), path.stem, job)

    # Any of these may lie inside the folder, and is no part of it.
    other_folders = [cache_folder(), Path(job.output), painted_masks.folder_of(job), *map(Path, job.places_of_pictures)]
    folder = Folder(path, frozenset(filter(None, other_folders)))
    parquet_names = sorted(name for name in folder.names if name.endswith(".parquet"))
    picture_files = [path / name for name in folder.names if extension(name) in decode.SUFFIXES]
    has_parquet_table = any(name.endswith("metadata.parquet") for name in parquet_names)
    has_data_set_files = bool(parquet_names) or any(mark in folder.names for mark in SAVED_MARKS)
    if has_parquet_table or (has_data_set_files and not picture_files):
        return DatasetSource(location, job, [path / name for name in parquet_names], sorted(picture_files))
    return FileSource(folder, folder.root.name, job)


def _why_missing(location: str, job: Job) -> str:
    """Return the message for a path that does not exist, naming the setting that gave it."""
    path = Path(location)
    parent = nearest_existing(path)
    existing_names = []
    if parent.is_dir():
        existing_names = os.listdir(parent)
    hint = did_you_mean(path.relative_to(parent).parts[0], existing_names)
    if location == job.mask_folder:
        return f'masks is {path}, which does not exist.{hint} Give a folder, "auto", "alpha" or "off".'
    if location in (job.source_folder, *job.further_sources):
        return f"sources is {path}, which does not exist.{hint} Give the folder of the before pictures."
    return f"There are no photos at {path}: it does not exist.{hint} Give a folder, a zip or a data set."


def content_digest(data: bytes) -> str:
    """Return the hash by which a picture's file is known, whatever its name."""
    return hashlib.sha256(data).hexdigest()[:32]


class PhotoReader:
    """Reads the crops that the model sees. It opens each folder, zip or data set only once."""

    def __init__(self, job: Job, resolution: int, size_multiple: int = 8) -> None:
        self.job = job
        self.resolution = resolution
        self.size_multiple = size_multiple
        self.sources: dict[str, Source] = {}
        self.class_images_among: dict[str, list[Entry]] = {}
        """The class images that were found among the photos, by the photos' location."""

    def source(self, location: str) -> Source:
        """Return the opened folder, zip or data set at this location."""
        if location not in self.sources:
            self.sources[location] = open_source(location, self.job)
        return self.sources[location]

    @functools.cached_property
    def painted_masks(self) -> dict[str, tuple[int, int]]:
        """Return the size and time of each painted or dropped mask, by its photo's digest."""
        return painted_masks.stamps(self.job)

    @functools.cached_property
    def mask_folder(self) -> StemIndex | None:
        """Return the index of the job's folder of masks, or None if it has none apart from its photos."""
        place = self.job.mask_folder
        if place is None or any(place == concept.images for concept in self.job.all_concepts):
            return None
        source = self.source(place)
        if not isinstance(source, FileSource):
            raise UserError(f"masks is {place}, a data set. Give a folder or a zip.")
        return masks.in_folder(source.tree, place)

    def crop(self, photo: Photo) -> Image.Image:
        """Return a photo scaled and cropped to its bucket."""
        return buckets.crop(self.decoded(photo).image, photo.bucket, photo.box)

    def source_crop(self, photo: Photo) -> Image.Image:
        """Return a pair's source as the model is given it: the same part as `crop`, at the same size."""
        if photo.degradation:
            return photo.degradation.applied(self.crop(photo)).resize(photo.bucket, Image.Resampling.LANCZOS)
        source = self.decoded(photo, photo.source_picture).image
        if photo.has_uneven_source:
            return buckets.crop(source, photo.bucket)
        return buckets.same_crop(source, photo.size, photo.bucket, photo.box)

    def all_sources(self, photo: Photo) -> list[Image.Image]:
        """Return all of a pair's sources as the model is given them."""
        further = [buckets.crop(self.decoded(photo, one.picture).image, one.bucket) for one in photo.references]
        return [self.source_crop(photo), *further]

    def mask(self, photo: Photo) -> Image.Image:
        """Return a photo's mask as loss weights, cropped as the photo is."""
        return buckets.crop(masks.weights(self.decoded(photo, photo.mask)), photo.bucket, photo.box)

    def shown(self, photo: Photo) -> Image.Image:
        """Return a photo's crop for people to look at: tinted outside its mask, and beside its sources."""
        crop = self.crop(photo)
        if photo.mask:
            crop = masks.shown_over(crop, self.mask(photo))
        if photo.is_paired:
            sources = [ImageOps.pad(source, crop.size, color="white") for source in self.all_sources(photo)]
            return pictures.side_by_side([*sources, crop])
        return crop

    def decoded(self, photo: Photo, companion: Companion | None = None) -> decode.Decoded:
        """Decode a photo, or its `companion`, uncropped. Raises `UserError` if the file changed since its check."""
        picture = companion or photo
        try:
            data = self.source(picture.source).read(picture.file)
        except (OSError, KeyError):
            data = b""
        if content_digest(data) != picture.digest:
            raise UserError(
                f"{picture.file} in {picture.source} changed or vanished after it was checked. Run the job again.",
                code="photo_changed",
            )
        # The smaller the box, the more pixels have to be kept for it.
        left, top, right, bottom = photo.box or (0, 0, 1, 1)
        return decode.decode(data, math.ceil(self.resolution / min(right - left, bottom - top)))
