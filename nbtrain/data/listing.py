"""List one concept's photos, and read its own class images."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from nbtrain.core import run_folder
from nbtrain.core.errors import UserError, listing
from nbtrain.core.findings import Findings, Level, at_level
from nbtrain.core.text import PLACEHOLDER, tidy
from nbtrain.data import pairing
from nbtrain.data.captions import caption_marks
from nbtrain.data.images import decode
from nbtrain.data.layouts.trees import Folder
from nbtrain.data.photos import Entry, Photo
from nbtrain.data.reading import read_picture
from nbtrain.data.sources import PhotoReader
from nbtrain.settings.job import Concept, Job

_MOST_UNCOUNTED_CLASS_IMAGES = 100


def list_photos(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Entry]:
    """Return the concept's photos, without decoding any. Raises `UserError` if it has none."""
    job, location, own = reader.job, concept.images, Findings()
    found = list(reader.source(location).entries(own, concept))
    entries = [entry for entry in found if not entry.is_class_image]
    if not entries:
        seen = [f"{finding.file}: {finding.message}" for finding in at_level(own, Level.SKIPPED)]
        content = "It holds:" if seen else "It is empty."
        heading = f"There are no photos in {location}. Add JPEG, PNG, HEIC or WebP images. {content}"
        raise UserError(listing(heading, seen, most=20))
    findings += own
    _report_output_folder(job, location, findings)
    reader.class_images_among[location] = [entry for entry in found if entry.is_class_image]
    _report_unused_class_images(reader.class_images_among[location], concept, findings)
    _report_masks([entry.mask for entry in entries if entry.mask], job, location, findings)
    if job.has_pairs and not job.degrade:
        return pairing.with_sources(reader, entries, findings)
    return entries


def read_class_images(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Photo]:
    """Return the pictures in `class_images`, or else those in a kohya project's own folder of them."""
    job, location, own = reader.job, concept.class_images or concept.images, Findings()
    found = _list_class_images(reader, concept, own)
    if not found and not concept.class_images:
        return []
    photos: list[Photo] = []
    for entry in found:
        if len(photos) == (job.num_class_images or _MOST_UNCOUNTED_CLASS_IMAGES):
            break
        try:
            photo, _ = read_picture(reader, location, entry)
        except decode.PhotoError as error:
            own.error("unusable_picture", entry.file, str(error), "class_images")
            continue
        caption, *others = _class_captions(entry) or [concept.class_prompt or ""]
        photos.append(replace(photo, caption=caption, other_captions=tuple(others), class_prompt=concept.class_prompt))
    findings += [finding.about(f"{location}/{finding.file}") for finding in own]
    if not photos and not job.generate_class_images:
        message = "has no usable class images. Add some, or turn generate_class_images on"
        findings.error("no_class_images", location, message, "class_images")
    missing = max(0, job.num_class_images - len(photos)) if job.generate_class_images else 0
    message = f"{len(found)} class images found, {len(photos)} used, {missing} to generate"
    findings.warn("own_class_images", location, message)
    return photos


def _list_class_images(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Entry]:
    job = reader.job
    if concept.class_images == concept.images:
        message = "class_images and images are the same folder. Class images show other members of the class."
        raise UserError.about("class_images", message, "no_class_images")
    if concept.class_images:
        of_class = Concept(images=concept.class_images, prompt=concept.class_prompt, trigger="off")
        try:
            return list(reader.source(concept.class_images).entries(findings, of_class))
        except UserError as error:
            raise UserError.about("class_images", str(error), "no_class_images") from None
    found = reader.class_images_among.get(concept.images, [])
    if not found and job.num_class_images and not job.generate_class_images:
        message = "generate_class_images is off, so the job needs class_images: a folder of your own."
        raise UserError.about("class_images", message, "no_class_images")
    return found


def _class_captions(entry: Entry) -> list[str]:
    expanded = [one for text in entry.captions for one in caption_marks.expand_wildcards(text)]
    texts = [tidy(PLACEHOLDER.sub("", caption_marks.without_marks(text))).lstrip(", ") for text in expanded]
    return [text for text in texts if text]


def _report_unused_class_images(entries: list[Entry], concept: Concept, findings: Findings) -> None:
    if not entries or (concept.class_prompt and not concept.class_images):
        return
    if concept.class_images:
        message = "is a class image, and is left out, for class_images"
    else:
        example = entries[0].name or "a photo of ..."
        message = f'is a class image, and is left out; set class_prompt = "{example}" to train on them'
    for entry in entries:
        findings.warn("class_image_unused", entry.file, message, "class_prompt")


def _report_masks(masks: list[str], job: Job, location: str, findings: Findings) -> None:
    if job.masks in ("off", "alpha"):
        for mask in masks:
            findings.skip("mask_unused", mask, f'a mask, and masks is "{job.masks}"')
    elif masks and not job.masks:
        message = (
            f"has masks for {len(masks)} of its photos, such as {masks[0]}, which weigh the loss;"
            ' masks = "off" ignores them'
        )
        findings.warn("masks_found", Path(location).name, message, "masks")


def _report_output_folder(job: Job, images: str, findings: Findings) -> None:
    """Name the user's own pictures in an output folder that lies among the photos."""
    output = Path(job.output)
    if output == Path(images) or not output.is_relative_to(images) or not os.path.isdir(output):
        return
    is_a_run = (output / run_folder.RECORD).is_file()
    for name in Folder(output).names:
        is_the_runs = is_a_run and Path(name).parts[0] in run_folder.FOLDERS
        if Path(name).suffix.lower() in decode.SUFFIXES and not is_the_runs:
            file = (output / name).relative_to(images).as_posix()
            findings.skip("in_output_folder", file, "in the output folder; move it, or choose another output")
