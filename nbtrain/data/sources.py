"""Open whatever a job names as its pictures, and read checked photos from it again."""

from __future__ import annotations

import hashlib
import os
import zipfile
from pathlib import Path

from PIL import Image

from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, nearest_existing
from nbtrain.core.job import Job
from nbtrain.core.validation import did_you_mean
from nbtrain.data import buckets, decode
from nbtrain.data.datasets import SAVED_MARKS, DatasetSource
from nbtrain.data.folders import FileSource
from nbtrain.data.photos import Companion, Photo, Source
from nbtrain.data.trees import Folder, Zip


def open_source(location: str, job: Job) -> Source:
    path = Path(location)
    if not path.is_absolute():
        return DatasetSource(location, job)
    if not os.path.exists(path):
        if matches := sorted(path.parent.glob(path.name)) if path.suffix == ".parquet" else []:
            return DatasetSource(location, job, matches)
        parent = nearest_existing(path)
        hint = did_you_mean(path.relative_to(parent).parts[0], os.listdir(parent) if parent.is_dir() else [])
        raise UserError(f"There are no photos at {path}: it does not exist.{hint} Give a folder, a zip or a data set.")
    if path.suffix == ".parquet" and path.is_file():
        return DatasetSource(location, job, [path])
    if path.is_file() and (
        path.suffix.lower() == ".zip" or (path.suffix.lower() not in decode.SUFFIXES and zipfile.is_zipfile(path))
    ):
        return FileSource(Zip(path), path.stem, job)
    others = [job.output, *(place for concept in job.all_concepts for place in (concept.images, concept.class_images))]
    folder = Folder(path, frozenset([cache_folder(), *(Path(place) for place in others if place)]))
    parquet = sorted(name for name in folder.names if name.endswith(".parquet"))
    has_pictures = any(os.path.splitext(name)[1].lower() in decode.SUFFIXES for name in folder.names)
    if any(name.endswith("metadata.parquet") for name in parquet) or (
        not has_pictures and (parquet or any(mark in folder.names for mark in SAVED_MARKS))
    ):
        return DatasetSource(location, job, [path / name for name in parquet])
    return FileSource(folder, folder.root.name, job)


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class PhotoReader:
    """Gives the crops that the model sees, opening each source once."""

    def __init__(self, job: Job, resolution: int, size_multiple: int = 8) -> None:
        self.job, self.resolution, self.size_multiple = job, resolution, size_multiple
        self.sources: dict[str, Source] = {}

    def source(self, location: str) -> Source:
        if location not in self.sources:
            self.sources[location] = open_source(location, self.job)
        return self.sources[location]

    def crop(self, photo: Photo, companion: Companion | None = None) -> Image.Image:
        """The photo's crop, or the same part of its `companion`."""
        picture = companion or photo
        try:
            data = self.source(picture.source).read(picture.file)
        except (OSError, KeyError):
            data = b""
        if content_digest(data) != picture.digest:
            raise UserError(
                f"{picture.file} in {picture.source} changed or vanished after it was checked. Run the job again."
            )
        return buckets.crop(decode.decode(data, self.resolution).image, photo.bucket)
