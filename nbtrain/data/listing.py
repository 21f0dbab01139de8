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

_DEFAULT_MAX_CLASS_IMAGES = 100  # where the job has no num_class_images


def list_photos(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Entry]:
    """Return the concept's photos, without decoding any. Raises `UserError` if it has none."""
    job = reader.job
    location = concept.images
    folder_findings = Findings()
    found = list(reader.source(location).entries(folder_findings, concept))
    entries = [entry for entry in found if not entry.is_class_image]
    if not entries:
        skipped = [f"{finding.file}: {finding.message}" for finding in at_level(folder_findings, Level.SKIPPED)]
        content = "It holds:" if skipped else "It is empty."
        heading = f"There are no photos in {location}. Add JPEG, PNG, HEIC or WebP images. {content}"
        raise UserError(listing(heading, skipped, most=20))

    findings += folder_findings
    _report_output_folder(job, location, findings)
    reader.class_images_among[location] = [entry for entry in found if entry.is_class_image]
    _report_unused_class_images(reader.class_images_among[location], concept, findings)
    _report_masks([entry.mask for entry in entries if entry.mask], job, location, findings)
    if job.has_source_files:
        return pairing.with_sources(reader, entries, findings)
    return entries


def read_class_images(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Photo]:
    """Return the pictures in `class_images`, or else those in a kohya project's own folder of them."""
    job = reader.job
    location = concept.class_images or concept.images
    folder_findings = Findings()
    found = _list_class_images(reader, concept, folder_findings)
    if not found and not concept.class_images:
        return []

    limit = job.num_class_images or _DEFAULT_MAX_CLASS_IMAGES
    photos: list[Photo] = []
    for entry in found:
        if len(photos) == limit:
            break
        try:
            photo, _ = read_picture(reader, location, entry)
        except decode.PhotoError as error:
            folder_findings.error("unusable_picture", entry.file, str(error), "class_images")
            continue
        caption, *others = _class_captions(entry) or [concept.class_prompt or ""]
        photos.append(replace(photo, caption=caption, other_captions=tuple(others), class_prompt=concept.class_prompt))
    findings += [finding.about(f"{location}/{finding.file}") for finding in folder_findings]

    if not photos and not job.generate_class_images:
        message = "has no usable class images. Add some, or turn generate_class_images on"
        findings.error("no_class_images", location, message, "class_images")
    missing = 0
    if job.generate_class_images:
        missing = max(0, job.num_class_images - len(photos))
    message = f"{len(found)} class images found, {len(photos)} used, {missing} to generate"
    findings.warn("own_class_images", location, message)
    return photos


def _list_class_images(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Entry]:
    job = reader.job
    if concept.class_images == concept.images:
        message = "class_images and images are the same folder. Class images show other members of the class."
        raise UserError.about("class_images", message, "no_class_images")
    if concept.class_images:
        class_concept = Concept(images=concept.class_images, prompt=concept.class_prompt, trigger="off")
        try:
            return list(reader.source(concept.class_images).entries(findings, class_concept))
        except UserError as error:
            raise UserError.about("class_images", str(error), "no_class_images") from None
    found = reader.class_images_among.get(concept.images, [])
    if not found and job.num_class_images and not job.generate_class_images:
        message = "generate_class_images is off, so the job needs class_images: a folder of your own."
        raise UserError.about("class_images", message, "no_class_images")
    return found


def _class_captions(entry: Entry) -> list[str]:
    """Return a class image's own captions, without kohya's marks and without any [trigger]."""
    captions = []
    for written in entry.captions:
        for expanded in caption_marks.expand_wildcards(written):
            plain = PLACEHOLDER.sub("", caption_marks.without_marks(expanded))
            caption = tidy(plain).lstrip(", ")
            if caption:
                captions.append(caption)
    return captions


def _report_unused_class_images(entries: list[Entry], concept: Concept, findings: Findings) -> None:
    """Warn of the class images among the photos, unless the job trains on them."""
    are_used = concept.class_prompt and not concept.class_images
    if are_used or not entries:
        return
    if concept.class_images:
        message = "is a class image, and is left out, since class_images names another folder"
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
    """Report the user's own pictures as skipped if they are in an output folder that lies among the photos."""
    output = Path(job.output)
    if output == Path(images) or not output.is_relative_to(images) or not os.path.isdir(output):
        return
    is_a_run = (output / run_folder.RECORD).is_file()
    for name in Folder(output).names:
        belongs_to_run = is_a_run and Path(name).parts[0] in run_folder.FOLDERS
        if Path(name).suffix.lower() in decode.SUFFIXES and not belongs_to_run:
            file = (output / name).relative_to(images).as_posix()
            findings.skip("in_output_folder", file, "in the output folder; move it, or choose another output")
