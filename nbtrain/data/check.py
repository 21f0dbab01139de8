"""Decode every photo and caption before any model loads, and say everything that is wrong at once."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from nbtrain.core import run_folder
from nbtrain.core.errors import UserError, listing
from nbtrain.core.job import Concept, Job
from nbtrain.core.limits import MOST_CAPTION_CHARACTERS, MOST_PHOTOS_IN_AN_EPOCH
from nbtrain.core.text import counted, tidy
from nbtrain.data import buckets, decode
from nbtrain.data.captions import cut_off_warnings, has_word, trigger_word
from nbtrain.data.duplicates import find_duplicates, signature
from nbtrain.data.photos import Entry, Findings, Photo
from nbtrain.data.report import Report
from nbtrain.data.sources import PhotoReader, content_digest
from nbtrain.data.trees import Folder
from nbtrain.models.base import Base

OnProgress = Callable[[int, int], None]


def check_photos(job: Job, resolution: int, base: Base | None, on_progress: OnProgress | None = None) -> Report:
    """`job` has absolute paths. Raises `UserError` if any file cannot be used."""
    reader, findings = PhotoReader(job, resolution, base.size_multiple if base else 8), Findings()
    photos: list[Photo] = []
    excluded = set(job.excluded)
    signatures: list[bytes] = []
    own_class_images: dict[str, list[Photo]] = {}
    for number, concept in enumerate(job.all_concepts, 1):
        listed = list_entries(reader, concept, findings)
        left_out = {entry.file for entry in listed if not excluded.isdisjoint(names_of(entry.file, number))}
        findings.skipped += [(file, "excluded") for file in sorted(left_out)]
        if not (listed := [entry for entry in listed if entry.file not in left_out]):
            raise UserError(f"Every photo in {concept.images} is excluded. Put some back.")
        edited = [replace(entry, caption=edited_caption(job, entry.file, number) or entry.caption) for entry in listed]
        entries = _captioned(edited, concept, findings, warn_of_gaps=any(entry.caption for entry in listed))
        if sum(photo.repeats for photo in photos) + sum(entry.repeats for entry in entries) > MOST_PHOTOS_IN_AN_EPOCH:
            raise UserError(
                f"With their repeats, the photos are over the limit of {MOST_PHOTOS_IN_AN_EPOCH:,} in one epoch. Lower"
                " repeats, and raise steps to train longer."
            )
        findings.skipped += _under_output(job, concept.images)
        for done, (photo, image) in enumerate(decode_all(reader, concept.images, entries, concept, findings), 1):
            photos.append(photo)
            signatures.append(signature(image))
            findings.warnings += size_warnings(photo, resolution)
            if on_progress:
                on_progress(done, len(entries))
        if concept.class_prompt and concept.class_prompt not in own_class_images:
            own_class_images[concept.class_prompt] = read_class_images(reader, concept, findings)
    if findings.errors:
        lines = [f"{file}: {remark}." for file, remark in sorted(findings.errors)]
        raise UserError(listing(f"{counted(len(lines), 'problem')} with the photos:", lines))
    findings.warnings += [
        (photos[copy].file, f"is a duplicate of {photos[first].file}") for copy, first in find_duplicates(signatures)
    ]
    findings.warnings += cut_off_warnings(photos, base) if base else []
    return Report(photos, own_class_images, sorted(findings.warnings), findings.skipped, reader)


def names_of(file: str, concept_number: int) -> tuple[str, str]:
    """What `captions` and `excluded` may call a photo: in its own concept alone, and in all."""
    return f"{concept_number}:{file}", file


def edited_caption(job: Job, file: str, concept_number: int) -> str:
    own, shared = names_of(file, concept_number)
    return tidy(job.captions.get(own) or job.captions.get(shared, ""))


def list_entries(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Entry]:
    location, already_skipped = concept.images, len(findings.skipped)
    entries = list(reader.source(location).entries(findings, concept.prompt))
    if not entries:
        seen = [f"{file}: {reason}" for file, reason in findings.skipped[already_skipped:]]
        heading = (
            f"There are no photos in {location}. Add JPEG, PNG, HEIC or WebP images."
            f" {'It holds:' if seen else 'It is empty.'}"
        )
        raise UserError(listing(heading, seen, most=20))
    return entries


def _under_output(job: Job, images: str) -> list[tuple[str, str]]:
    """The user's own pictures in an output folder that lies among the photos."""
    output = Path(job.output)
    if output == Path(images) or not output.is_relative_to(images) or not os.path.isdir(output):
        return []
    is_a_run = (output / run_folder.RECORD).is_file()
    return [
        ((output / name).relative_to(images).as_posix(), "in the output folder; move it, or choose another output")
        for name in Folder(output).names
        if Path(name).suffix.lower() in decode.SUFFIXES and not (is_a_run and Path(name).parts[0] in run_folder.FOLDERS)
    ]


def size_warnings(photo: Photo, resolution: int) -> list[tuple[str, str]]:
    (width, height), bucket = photo.size, photo.bucket
    remark = f"{width}x{height} is smaller than the resolution, {resolution}; it is scaled up and will look soft"
    return [(photo.file, remark)] if width < bucket[0] or height < bucket[1] else []


def check_caption(entry: Entry, concept: Concept, findings: Findings, warn_of_gaps: bool) -> None:
    word = entry.trigger or trigger_word(concept)
    if len(entry.caption) > MOST_CAPTION_CHARACTERS:
        remark = f"its caption is over the limit of {MOST_CAPTION_CHARACTERS:,} characters. Shorten it"
        findings.errors.append((entry.file, remark))
    elif entry.caption and word and not has_word(entry.caption, word):
        findings.warnings.append((entry.file, f'its caption lacks the trigger word "{word}"'))
    elif not entry.caption and warn_of_gaps and concept.prompt:
        findings.warnings.append((entry.file, "has no caption, so the prompt is used"))
    elif not entry.caption and not concept.prompt:
        findings.errors.append((entry.file, "has no caption. Write one, or give the job a prompt"))


def _captioned(entries: list[Entry], concept: Concept, findings: Findings, warn_of_gaps: bool) -> list[Entry]:
    """Give each entry its final caption and repeats."""
    if concept.prompt or any(entry.caption for entry in entries):
        for entry in entries:
            check_caption(entry, concept, findings, warn_of_gaps)
    else:
        findings.errors.append(
            (concept.images, 'has no captions, so the job needs a prompt, such as prompt = "a photo of sks dog"')
        )
    return [
        Entry(entry.file, entry.caption or concept.prompt or "", entry.repeats * concept.repeats) for entry in entries
    ]


def decode_all(
    reader: PhotoReader, location: str, entries: Iterable[Entry], concept: Concept, findings: Findings
) -> Iterator[tuple[Photo, Image.Image]]:
    side = reader.resolution
    for entry in entries:
        try:
            data = reader.source(location).read(entry.file)
            decoded = decode.decode(data, side)
        except OSError as error:
            findings.errors.append(
                (entry.file, f"cannot be read ({error.strerror or error}). Copy it again, or remove it")
            )
        except decode.PhotoError as error:
            findings.errors.append((entry.file, str(error)))
        else:
            bucket = (
                buckets.nearest_bucket(decoded.size, side, reader.size_multiple) if reader.job.buckets else (side, side)
            )
            digest = content_digest(data)
            yield (
                Photo(
                    location,
                    entry.file,
                    entry.caption,
                    digest,
                    decoded.size,
                    bucket,
                    entry.repeats,
                    concept.class_prompt,
                ),
                decoded.image,
            )


def read_class_images(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Photo]:
    job, location = reader.job, concept.class_images
    if not location:
        if not job.generate_class_images:
            raise UserError("generate_class_images is off, so the job needs class_images: a folder of your own.")
        return []
    if location == concept.images:
        raise UserError("class_images and images are the same folder. Class images show other members of the class.")
    own = Findings()
    found = list(reader.source(location).entries(own, concept.class_prompt))
    entries = (Entry(entry.file, concept.class_prompt or "") for entry in found)
    usable = (photo for photo, _ in decode_all(reader, location, entries, concept, own))
    photos = list(itertools.islice(usable, job.num_class_images))
    findings.errors += [(f"{location}/{file}", remark) for file, remark in own.errors]
    if not photos and not job.generate_class_images:
        findings.errors.append((location, "has no usable class images. Add some, or turn generate_class_images on"))
    missing = job.num_class_images - len(photos) if job.generate_class_images else 0
    findings.warnings.append((location, f"{len(found)} class images found, {len(photos)} used, {missing} to generate"))
    return photos
