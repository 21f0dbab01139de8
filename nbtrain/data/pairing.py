"""Give each listed picture its source, and keep some pairs out of training."""

from __future__ import annotations

import heapq
import os
import re
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.data.layouts import pair_names
from nbtrain.data.layouts.folders import FileSource
from nbtrain.data.photos import Entry, Photo, warn_of_stray_source
from nbtrain.data.sources import PhotoReader
from nbtrain.settings import pairs
from nbtrain.settings.job import Concept, Job
from nbtrain.settings.validation import did_you_mean

_LAYOUTS = "before/1.png beside after/1.png, or a_before.png beside a_after.png"


def with_sources(reader: PhotoReader, entries: list[Entry], findings: Findings) -> list[Entry]:
    """Sources that lie with the pictures are listed with them. Those in a folder of their own are added here."""
    job = reader.job
    if job.source_folder and job.images and isinstance(reader.source(job.images), FileSource):
        entries = _from_folder(reader, job.source_folder, entries, findings)
    if not any(entry.before for entry in entries):
        raise UserError.about("images", _no_pairs(job, entries), "no_pairs")
    return entries


def held_out(job: Job, photos: list[Photo]) -> list[Photo]:
    """By their content, so that they stay the same whatever the files are called, and in every attempt."""
    count = pairs.held_out_count(job.held_out, len(photos)) if job.has_pairs else 0
    return heapq.nsmallest(count, photos, key=lambda photo: photo.digest)


def shown_pairs(job: Job, photos: list[Photo]) -> list[Photo]:
    """Those that previews and scores use. With none held out, they are some that are trained on."""
    return held_out(job, photos) or heapq.nsmallest(4, photos, key=lambda photo: photo.digest)


def _from_folder(reader: PhotoReader, place: str, entries: list[Entry], findings: Findings) -> list[Entry]:
    source = reader.source(place)
    if not isinstance(source, FileSource):
        raise UserError(f"sources is {place}, a data set. Give the data set as images, and its column as sources.")
    own = Findings()
    theirs = {entry.file: entry for entry in source.entries(own, Concept(images=place))}
    findings += [finding.about(f"{place}/{finding.file}") for finding in own]
    found = pair_names.match([entry.file for entry in entries], list(theirs))
    for stray in sorted(theirs.keys() - found.values()):
        warn_of_stray_source(stray, findings)
    return [
        replace(entry, before=(place, name), captions=entry.captions or theirs[name].captions)
        if (name := found.get(entry.file))
        else entry
        for entry in entries
    ]


def _no_pairs(job: Job, entries: list[Entry]) -> str:
    example, images = entries[0].file, Path(job.images or "")
    if job.source_folder:
        return f"No picture in {job.source_folder} has the name of one in {images}, such as {example}. Rename them."
    if not (word := job.source_word):
        return (
            f"There are no pairs in {images}. Both sides need one name, as in {_LAYOUTS}. Or set sources to the folder"
            " of the before pictures."
        )
    words = {part for entry in entries for part in re.split(r"[-_./ ]", entry.file)}
    beside = os.listdir(images.parent) if images.parent.is_dir() else []
    return (
        f'sources is "{word}", which is no folder here, and no subfolder, ending or column in {images}.'
        f'{did_you_mean(word, sorted({*beside, *words} - {word}))} Give the folder of the before pictures, or "auto".'
    )
