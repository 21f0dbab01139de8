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
from nbtrain.data.photos import Companion, Entry, Photo, Reference
from nbtrain.data.sources import PhotoReader, content_digest

SMALL_SUBJECT = "small_subject"
_ASPECT_RATIO_TOLERANCE = 0.03


@dataclass
class LoadedPhoto:
    """A photo with its pixels, its mask and its findings. The steps of `read_photo` fill it in."""

    photo: Photo
    image: Image.Image
    """The uncropped picture, possibly shrunk."""
    mask: Image.Image | None = None
    findings: Findings = field(default_factory=Findings)

    def warn(self, code: str, message: str) -> None:
        """Add a warning about this photo."""
        self.findings.warn(code, self.photo.file, message)

    def shown(self) -> Image.Image:
        """Return its crop for people to look at, tinted outside its mask."""
        crop = buckets.crop(self.image, self.photo.bucket, self.photo.box)
        if not self.mask:
            return crop
        return masks.shown_over(crop, buckets.crop(self.mask, self.photo.bucket, self.photo.box))


def read_picture(reader: PhotoReader, location: str, entry: Entry) -> tuple[Photo, decode.Decoded]:
    """Decode one picture without its mask or source, and choose its bucket. Raises `PhotoError`."""
    data = _read_bytes(reader, location, entry.file)
    decoded = decode.decode(data, reader.resolution)
    return Photo(location, entry.file, "", content_digest(data), decoded.size, _bucket(reader, decoded.size)), decoded


def read_photo(reader: PhotoReader, location: str, entry: Entry) -> LoadedPhoto:
    """Decode and check one photo, with its source and its mask. Raises `PhotoError`."""
    job = reader.job
    photo, decoded = read_picture(reader, location, entry)
    loaded = LoadedPhoto(photo, decoded.image)
    if decoded.was_hdr:
        loaded.warn("hdr", "is HDR, and was tone-mapped; check its look")
    _add_source(reader, entry, loaded)
    _add_mask(reader, entry, loaded, decoded)

    if loaded.mask:
        _frame_subject(loaded, loaded.mask, job.crop_to_subject)
    elif photo.digest in reader.painted_masks:
        pass  # its mask was dropped on purpose
    elif job.masks == "alpha":
        loaded.warn("no_mask", "has nothing transparent, so all of it is trained on")
    elif job.masks in ("masklabel", "-masklabel") or job.mask_folder:
        loaded.warn("no_mask", "has no mask, so all of it is trained on")

    width, height = loaded.photo.size
    if width < photo.bucket[0] or height < photo.bucket[1]:
        loaded.warn(
            "low_resolution",
            f"{width}x{height} is smaller than the resolution, {reader.resolution}; it is scaled up and will look soft",
        )
    return loaded


def mask_place(reader: PhotoReader, location: str, entry: Entry) -> tuple[str, str] | None:
    """Return the location and the name of a photo's mask file, if it has one that the job uses."""
    job = reader.job
    if job.masks in ("off", "alpha"):
        return None
    if job.mask_folder and reader.mask_folder:
        name = reader.mask_folder.find(stem(entry.file))
        if name:
            return job.mask_folder, name
    if entry.mask:
        return location, entry.mask
    return None


def source_place(location: str, entry: Entry) -> tuple[str, str] | None:
    """Return the location and the name of a pair's source picture, if the entry has one."""
    if not entry.before:
        return None
    source_location, name = entry.before
    return source_location or location, name


def reference_places(location: str, entry: Entry) -> list[tuple[str, str] | None]:
    """Return the location and the name of each further source of a pair, or None where it is missing."""
    return [place and (place[0] or location, place[1]) for place in entry.references]


def _bucket(reader: PhotoReader, size: buckets.Size) -> buckets.Size:
    if reader.job.buckets:
        return buckets.nearest_bucket(size, reader.resolution, reader.size_multiple)
    return reader.resolution, reader.resolution


def _read_bytes(reader: PhotoReader, location: str, file: str) -> bytes:
    try:
        return reader.source(location).read(file)
    except OSError as error:
        raise decode.PhotoError(f"cannot be read ({error.strerror or error}). Copy it again, or remove it") from None


def _read_companion(reader: PhotoReader, place: tuple[str, str], role: str) -> tuple[Companion, decode.Decoded]:
    """Decode a photo's mask or source, as `role` calls it. Raises `PhotoError`."""
    location, name = place
    try:
        data = _read_bytes(reader, location, name)
        decoded = decode.decode(data, reader.resolution)
    except decode.PhotoError as error:
        raise decode.PhotoError(f"its {role} {name}: {error}") from None
    return Companion(location, name, content_digest(data)), decoded


def _other_shape(name: str, size: buckets.Size, photo: Photo, role: str) -> str | None:
    """Return the words that say that a photo's mask or source is not of its shape, or None if it is."""
    tolerance = _ASPECT_RATIO_TOLERANCE
    if role == "source":
        tolerance = max(tolerance, 1 / min(size))  # a tiny source's sides are rounded to whole pixels
    width, height = size
    photo_width, photo_height = photo.size
    if abs(width * photo_height / (height * photo_width) - 1) <= tolerance:
        return None
    return f"its {role} {name} is {width}x{height}, and not of its shape, {photo_width}x{photo_height}"


def _add_source(reader: PhotoReader, entry: Entry, loaded: LoadedPhoto) -> None:
    job = reader.job
    photo = loaded.photo
    place = source_place(photo.source, entry)
    if job.degrade:
        loaded.photo = replace(photo, degradation=Degradation.drawn(job, photo.digest))
    elif place:
        source, decoded = _read_companion(reader, place, "source")
        other_shape = _other_shape(source.file, decoded.size, photo, "source")
        # One of several sources may be a thing to put into the picture, and not the picture before an edit.
        if other_shape and not job.further_sources:
            raise decode.PhotoError(f"{other_shape}. Crop both alike")
        if other_shape:
            loaded.warn("uneven_source", f"{other_shape}, so it is cropped; only the later sources keep their shapes")
        references = _read_references(reader, entry, photo)
        loaded.photo = replace(photo, source_picture=source, references=references, has_uneven_source=bool(other_shape))
        if source.digest == photo.digest:
            loaded.warn("same_as_source", "is the same file as its source, so it teaches no change")
    elif job.objective.takes_source:
        raise decode.PhotoError("has no source of its name. Add one, or remove this picture")


def _read_references(reader: PhotoReader, entry: Entry, photo: Photo) -> tuple[Reference, ...]:
    references = []
    for setting, place in zip(reader.job.further_sources, reference_places(photo.source, entry), strict=True):
        if place is None:
            raise decode.PhotoError(f"has no source of its name in {setting}. Add one, or remove this picture")
        picture, decoded = _read_companion(reader, place, "source")
        references.append(Reference(picture, _bucket(reader, decoded.size)))
    return tuple(references)


def _add_mask(reader: PhotoReader, entry: Entry, loaded: LoadedPhoto, decoded: decode.Decoded) -> None:
    """Give the photo the first mask that it has: a painted one, its alpha channel, a file, or a model's."""
    photo = loaded.photo
    if photo.digest in reader.painted_masks:
        folder = painted_masks.folder_of(reader.job)
        assert folder
        painted = (str(folder), painted_masks.file_in(folder, photo.digest).name)
        if _read_bytes(reader, *painted) != painted_masks.DROPPED:
            _add_mask_file(reader, loaded, painted, "painted mask")
        return
    if reader.job.masks == "alpha" and decoded.alpha:
        loaded.photo = replace(photo, mask=Companion(photo.source, photo.file, photo.digest))
        loaded.mask = decoded.alpha
        return
    place = mask_place(reader, photo.source, entry)
    if place:
        _add_mask_file(reader, loaded, place, "mask")
    elif reader.job.masks == "auto":
        loaded.photo = replace(photo, has_auto_mask=True)
        file = masks.auto_mask_file(photo.digest)
        with suppress(OSError, decode.PhotoError):  # if it is missing or damaged, the worker makes it
            data = file.read_bytes()
            loaded.mask = masks.weights(decode.decode(data, reader.resolution))
            loaded.photo = replace(loaded.photo, mask=Companion(str(file.parent), file.name, content_digest(data)))


def _add_mask_file(reader: PhotoReader, loaded: LoadedPhoto, place: tuple[str, str], role: str) -> None:
    companion, decoded = _read_companion(reader, place, role)
    other_shape = _other_shape(companion.file, decoded.size, loaded.photo, role)
    if other_shape:
        raise decode.PhotoError(f"{other_shape}. Make it again")
    loaded.photo = replace(loaded.photo, mask=companion)
    loaded.mask = masks.weights(decoded)


def _frame_subject(loaded: LoadedPhoto, mask: Image.Image, crop_to_subject: bool) -> None:
    """Crop to the masked subject if the job asks for that, and check how much of the frame the subject fills."""
    photo = loaded.photo
    closer_box = masks.box_around(mask, photo.size, photo.bucket)
    if crop_to_subject and closer_box:
        left, top, right, bottom = closer_box
        size = (round(photo.size[0] * (right - left)), round(photo.size[1] * (bottom - top)))
        loaded.photo = replace(photo, box=closer_box, size=size)
    share = np.asarray(buckets.crop(mask, photo.bucket, loaded.photo.box)).mean() / 255
    if share == 0 and closer_box is None:
        raise decode.PhotoError("its mask is all black, so nothing of it would be learned. White marks the subject")
    if share < masks.SMALL_SUBJECT:
        fix = "a closer photo would teach more"
        if closer_box and not crop_to_subject:
            fix = "crop_to_subject = true crops closer"
        loaded.warn(SMALL_SUBJECT, f"its subject fills only {share:.0%} of the frame; {fix}")
