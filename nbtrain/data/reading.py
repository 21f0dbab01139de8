"""Decode one listed picture, with its mask and its source, into a `Photo` that has yet to get its captions."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from nbtrain.core.findings import Findings
from nbtrain.data import masks
from nbtrain.data.images import buckets, decode, painted_masks
from nbtrain.data.images.degrading import Degradation
from nbtrain.data.layouts.names import stem
from nbtrain.data.photos import Companion, Entry, Photo
from nbtrain.data.sources import PhotoReader, content_digest

SMALL_SUBJECT = "small_subject"
_LARGEST_SHAPE_GAP = 0.03


@dataclass
class Seen:
    photo: Photo
    image: Image.Image
    """All of it, possibly shrunk."""
    mask: Image.Image | None = None
    findings: Findings = field(default_factory=Findings)

    def warn(self, code: str, message: str) -> None:
        self.findings.warn(code, self.photo.file, message)

    def shown(self) -> Image.Image:
        crop = buckets.crop(self.image, self.photo.bucket, self.photo.box)
        return masks.shown_over(crop, buckets.crop(self.mask, self.photo.bucket, self.photo.box)) if self.mask else crop


def read_picture(reader: PhotoReader, location: str, entry: Entry) -> tuple[Photo, decode.Decoded]:
    """Raises `PhotoError`."""
    side, data = reader.resolution, _bytes(reader, location, entry.file)
    decoded = decode.decode(data, side)
    bucket = buckets.nearest_bucket(decoded.size, side, reader.size_multiple) if reader.job.buckets else (side, side)
    return Photo(location, entry.file, "", content_digest(data), decoded.size, bucket), decoded


def read_photo(reader: PhotoReader, location: str, entry: Entry) -> Seen:
    """Raises `PhotoError`."""
    photo, decoded = read_picture(reader, location, entry)
    seen = Seen(photo, decoded.image)
    if decoded.was_hdr:
        seen.warn("hdr", "is HDR, and was tone-mapped; check its look")
    _add_source(reader, entry, seen)
    _add_mask(reader, entry, seen, decoded)
    if seen.mask:
        _frame(seen, seen.mask, reader.job.crop_to_subject)
    elif photo.digest in reader.painted_masks:
        pass  # its mask was dropped on purpose
    elif reader.job.masks in ("alpha", "masklabel", "-masklabel") or reader.job.mask_folder:
        lack = "nothing transparent" if reader.job.masks == "alpha" else "no mask"
        seen.warn("no_mask", f"has {lack}, so all of it is trained on")
    (width, height), bucket = seen.photo.size, photo.bucket
    if width < bucket[0] or height < bucket[1]:
        seen.warn(
            "low_resolution",
            f"{width}x{height} is smaller than the resolution, {reader.resolution}; it is scaled up and will look soft",
        )
    return seen


def mask_place(reader: PhotoReader, location: str, entry: Entry) -> tuple[str, str] | None:
    """The source and the name of a photo's own mask file."""
    job = reader.job
    if job.masks in ("off", "alpha"):
        return None
    if job.mask_folder and reader.mask_folder and (found := reader.mask_folder.find(stem(entry.file))):
        return job.mask_folder, found
    return (location, entry.mask) if entry.mask else None


def source_place(location: str, entry: Entry) -> tuple[str, str] | None:
    return entry.before and (entry.before[0] or location, entry.before[1])


def _bytes(reader: PhotoReader, location: str, file: str) -> bytes:
    try:
        return reader.source(location).read(file)
    except OSError as error:
        raise decode.PhotoError(f"cannot be read ({error.strerror or error}). Copy it again, or remove it") from None


def _companion(
    reader: PhotoReader, place: tuple[str, str], photo: Photo, role: str
) -> tuple[Companion, decode.Decoded]:
    try:
        data = _bytes(reader, *place)
        decoded = decode.decode(data, reader.resolution)
    except decode.PhotoError as error:
        raise decode.PhotoError(f"its {role} {place[1]}: {error}") from None
    (width, height), rounding = decoded.size, 1 / min(decoded.size) if role == "source" else 0
    if abs(width * photo.size[1] / (height * photo.size[0]) - 1) > max(_LARGEST_SHAPE_GAP, rounding):
        fix = "Crop both alike" if role == "source" else "Make it again"
        raise decode.PhotoError(
            f"its {role} {place[1]} is {width}x{height}, and not of its shape, {photo.size[0]}x{photo.size[1]}. {fix}"
        )
    return Companion(*place, content_digest(data)), decoded


def _add_source(reader: PhotoReader, entry: Entry, seen: Seen) -> None:
    job, photo = reader.job, seen.photo
    if job.degrade:
        seen.photo = replace(photo, degradation=Degradation.drawn(job, photo.digest))
    elif place := source_place(photo.source, entry):
        source, _ = _companion(reader, place, photo, "source")
        seen.photo = replace(photo, source_picture=source)
        if source.digest == photo.digest:
            seen.warn("same_as_source", "is the same file as its source, so it teaches no change")
    elif job.has_pairs:
        raise decode.PhotoError("has no source of its name. Add one, or remove this picture")


def _add_mask(reader: PhotoReader, entry: Entry, seen: Seen, decoded: decode.Decoded) -> None:
    photo = seen.photo
    if photo.digest in reader.painted_masks:
        _add_painted_mask(reader, seen)
    elif reader.job.masks == "alpha" and decoded.alpha:
        seen.photo, seen.mask = replace(photo, mask=Companion(photo.source, photo.file, photo.digest)), decoded.alpha
    elif place := mask_place(reader, photo.source, entry):
        companion, mask = _companion(reader, place, photo, "mask")
        seen.photo, seen.mask = replace(photo, mask=companion), masks.weights(mask)
    elif reader.job.masks == "auto":
        seen.photo, file = replace(photo, has_auto_mask=True), masks.auto_mask_file(photo.digest)
        with suppress(OSError, decode.PhotoError):  # it has yet to be found, or is found again
            seen.mask = masks.weights(decode.decode(data := file.read_bytes(), reader.resolution))
            seen.photo = replace(seen.photo, mask=Companion(str(file.parent), file.name, content_digest(data)))


def _add_painted_mask(reader: PhotoReader, seen: Seen) -> None:
    folder = painted_masks.folder_of(reader.job)
    assert folder
    place = (str(folder), painted_masks.file_in(folder, seen.photo.digest).name)
    if _bytes(reader, *place) != painted_masks.DROPPED:
        companion, mask = _companion(reader, place, seen.photo, "painted mask")
        seen.photo = replace(seen.photo, mask=companion)
        seen.mask = masks.weights(mask)


def _frame(seen: Seen, mask: Image.Image, crops: bool) -> None:
    photo = seen.photo
    closer = masks.box_around(mask, photo.size, photo.bucket)
    if crops and closer:
        size = (round(photo.size[0] * (closer[2] - closer[0])), round(photo.size[1] * (closer[3] - closer[1])))
        seen.photo = replace(photo, box=closer, size=size)
    share = np.asarray(buckets.crop(mask, photo.bucket, seen.photo.box)).mean() / 255
    if share == 0 and closer is None:
        raise decode.PhotoError("its mask is all black, so nothing of it would be learned. White marks the subject")
    if share < masks.SMALL_SUBJECT:
        fix = "crop_to_subject = true crops closer" if closer and not crops else "a closer photo would teach more"
        seen.warn(SMALL_SUBJECT, f"its subject fills only {share:.0%} of the frame; {fix}")
