"""Decode every photo and caption before any model loads, and say everything that is wrong at once."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nbtrain.core import pairs, run_folder
from nbtrain.core.errors import UserError, listing
from nbtrain.core.job import Concept, Job
from nbtrain.core.limits import MOST_PHOTOS_IN_AN_EPOCH
from nbtrain.core.text import PLACEHOLDER, counted, tidy
from nbtrain.data import decode, model_captions, pairing
from nbtrain.data.captions import cut_off_warnings
from nbtrain.data.duplicates import find_duplicates, signature
from nbtrain.data.final_captions import NO_CAPTION, choose, is_excluded
from nbtrain.data.photos import NO_PICTURE, Entry, Findings, Photo
from nbtrain.data.reading import read_photo, read_picture
from nbtrain.data.report import Report
from nbtrain.data.sources import PhotoReader
from nbtrain.data.trees import Folder
from nbtrain.models.base import Base

OnProgress = Callable[[int, int], None]
Listed = list[tuple[int, Concept, list[Entry]]]
"""Each concept, after its number, with its photos that are not excluded."""
_MOST_UNCOUNTED_CLASS_IMAGES = 100


def check_photos(
    job: Job, resolution: int, base: Base | None, on_progress: OnProgress | None = None, size_multiple: int = 8
) -> Report:
    """`job` has absolute paths. Raises `UserError` if any file cannot be used."""
    reader, findings = PhotoReader(job, resolution, base.size_multiple if base else size_multiple), Findings()
    listed, written = list_photos(reader, findings), model_captions.read(job)
    photos: list[Photo] = []
    signatures: list[bytes] = []
    own_class_images: dict[str, list[Photo]] = {}
    for number, concept, entries in listed:
        findings.skipped += _under_output(job, concept.images)
        has_captions = any(entry.caption for entry in entries)
        if not (concept.prompt or has_captions or written or job.captions or job.add_trigger or job.has_pairs):
            remark = 'has no captions, so the job needs a prompt, such as prompt = "a photo of sks dog"'
            findings.errors.append((concept.images, f"{remark}; or have `nbtrain caption` write them"))
        may_lack = concept.prompt or has_captions or written or job.captions
        for done, entry in enumerate(entries, 1):
            try:
                seen = read_photo(reader, concept.images, entry)
            except decode.PhotoError as error:
                findings.errors.append((entry.file, str(error)))
                continue
            chosen = choose(job, concept, number, entry, written.get(seen.photo.digest))
            photos.append(chosen.given_to(seen.photo, entry, concept))
            signatures.append(signature(seen.image))
            fault = chosen.error(job)
            findings.errors += [(entry.file, fault)] if fault and (may_lack or fault != NO_CAPTION) else []
            findings.warnings += [(entry.file, one) for one in (*seen.warnings, chosen.warning(has_captions)) if one]
            if on_progress:
                on_progress(done, len(entries))
        if concept.class_prompt and concept.class_prompt not in own_class_images:
            own_class_images[concept.class_prompt] = read_class_images(reader, concept, findings)
    if job.crop_to_subject and photos and not any(photo.mask or photo.has_auto_mask for photo in photos):
        findings.errors.append(("crop_to_subject", 'no photo has a mask to crop to. Set masks = "auto"'))
    if findings.errors:
        strays = [one for one in findings.warnings if one[1] == NO_PICTURE]  # a misspelt name makes one of each
        lines = [f"{file}: {remark}." for file, remark in sorted(findings.errors + strays)]
        raise UserError(listing(f"{counted(len(lines), 'problem')} with the photos:", lines))
    findings.warnings += [
        (photos[copy].file, f"is a duplicate of {photos[first].file}") for copy, first in find_duplicates(signatures)
    ]
    findings.warnings += cut_off_warnings(photos, base, job) if base else []
    return Report(photos, own_class_images, sorted(findings.warnings), findings.skipped, reader)


def list_photos(reader: PhotoReader, findings: Findings) -> Listed:
    """No picture is decoded for this."""
    listed, excluded = Listed(), set(reader.job.excluded)
    for number, concept in enumerate(reader.job.all_concepts, 1):
        entries = list_entries(reader, concept, findings)
        left_out = {entry.file for entry in entries if is_excluded(entry, number, excluded)}
        findings.skipped += [(file, "excluded") for file in sorted(left_out)]
        if len(left_out) == len(entries):
            raise UserError(f"Every photo in {concept.images} is excluded. Put some back.")
        listed.append((number, concept, [entry for entry in entries if entry.file not in left_out]))
    if reader.job.has_pairs and (reader.job.held_out or 0) >= (count := sum(len(one) for *_, one in listed)):
        raise UserError(
            f"held_out is {reader.job.held_out}, which leaves none of the {count} pairs to train on. Lower it."
        )
    if photos_in_epoch(listed, reader.job) > MOST_PHOTOS_IN_AN_EPOCH:
        raise UserError(
            f"With their repeats, the photos are over the limit of {MOST_PHOTOS_IN_AN_EPOCH:,} in one epoch. Lower"
            " repeats, and raise steps to train longer."
        )
    return listed


def photos_in_epoch(listed: Listed, job: Job) -> int:
    return epoch_length([entry.repeats * concept.repeats for _, concept, entries in listed for entry in entries], job)


def epoch_length(repeats: list[int], job: Job) -> int:
    """`repeats` has each photo's. Held-out pairs are counted at the mean."""
    held_out = pairs.held_out_count(job.held_out, len(repeats)) if job.has_pairs else 0
    return max(1, sum(repeats) - sum(repeats) * held_out // max(1, len(repeats)))


def list_entries(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Entry]:
    location, already_skipped = concept.images, len(findings.skipped)
    found = list(reader.source(location).entries(findings, concept))
    entries = [entry for entry in found if not entry.is_class_image]
    if not entries:
        seen = [f"{file}: {reason}" for file, reason in findings.skipped[already_skipped:]]
        heading = (
            f"There are no photos in {location}. Add JPEG, PNG, HEIC or WebP images."
            f" {'It holds:' if seen else 'It is empty.'}"
        )
        raise UserError(listing(heading, seen, most=20))
    reader.class_images_among[location] = others = [entry for entry in found if entry.is_class_image]
    if others and (concept.class_images or not concept.class_prompt):
        fix = f'set class_prompt = "{others[0].name or "a photo of ..."}" to train on them'
        remark = f"is a class image, and is left out{', for class_images' if concept.class_images else f'; {fix}'}"
        findings.warnings += [(entry.file, remark) for entry in others]
    if masks := [entry.mask for entry in entries if entry.mask]:
        if reader.job.masks in ("off", "alpha"):
            findings.skipped += [(mask, f'a mask, and masks is "{reader.job.masks}"') for mask in masks]
        elif not reader.job.masks:
            remark = f'has masks for {len(masks)} of its photos, which weigh the loss; masks = "off" ignores them'
            findings.warnings.append((Path(location).name, remark))
    return (
        pairing.with_sources(reader, entries, findings) if reader.job.has_pairs and not reader.job.degrade else entries
    )


def read_class_images(reader: PhotoReader, concept: Concept, findings: Findings) -> list[Photo]:
    """From `class_images`, or else from a kohya project's own folder of them."""
    job, location, own = reader.job, concept.class_images or concept.images, Findings()
    if concept.class_images == concept.images:
        raise UserError("class_images and images are the same folder. Class images show other members of the class.")
    if concept.class_images:
        of_class = Concept(images=location, prompt=concept.class_prompt)
        found = list(reader.source(location).entries(own, of_class))
    elif not (found := reader.class_images_among.get(location, [])):
        if job.num_class_images and not job.generate_class_images:
            raise UserError("generate_class_images is off, so the job needs class_images: a folder of your own.")
        return []
    photos: list[Photo] = []
    for entry in found:
        if len(photos) == (job.num_class_images or _MOST_UNCOUNTED_CLASS_IMAGES):
            break
        try:
            photo, _ = read_picture(reader, location, entry)
        except decode.PhotoError as error:
            own.errors.append((entry.file, str(error)))
            continue
        texts = [tidy(PLACEHOLDER.sub("", text)).lstrip(", ") for text in entry.captions if job.reading != 1]
        caption, *others = list(filter(None, texts)) or [concept.class_prompt or ""]
        photos.append(replace(photo, caption=caption, other_captions=tuple(others), class_prompt=concept.class_prompt))
    findings.errors += [(f"{location}/{file}", remark) for file, remark in own.errors]
    findings.warnings += [(f"{location}/{file}", remark) for file, remark in own.warnings]
    if not photos and not job.generate_class_images:
        findings.errors.append((location, "has no usable class images. Add some, or turn generate_class_images on"))
    missing = max(0, job.num_class_images - len(photos)) if job.generate_class_images else 0
    findings.warnings.append((location, f"{len(found)} class images found, {len(photos)} used, {missing} to generate"))
    return photos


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
