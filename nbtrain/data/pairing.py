"""Give each listed picture its source, and choose the pairs that are held out of training."""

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
from nbtrain.settings.job import Concept, Job
from nbtrain.settings.validation import did_you_mean

_LAYOUTS = "before/1.png beside after/1.png, or a_before.png beside a_after.png"
_PAIRS_SHOWN = 4
_WORD_BREAK = re.compile(r"[-_./ ]")  # "/", "_" and "." in "day/1_a.png"


def with_sources(reader: PhotoReader, entries: list[Entry], findings: Findings) -> list[Entry]:
    """Return the entries with their sources. Raises `UserError` if none has one.

    Sources that lie among the pictures are in the entries already. Those in a folder of their own are added here.
    """
    job = reader.job
    if job.source_folder and job.images and isinstance(reader.source(job.images), FileSource):
        entries = _add_sources_from(reader, job.source_folder, entries, findings)
    if not any(entry.before for entry in entries):
        raise UserError.about("images", _why_no_pairs(job, entries), "no_pairs")
    for index, place in enumerate(job.further_sources):
        if os.path.isabs(place) and job.images and isinstance(reader.source(job.images), FileSource):
            entries = _add_references_from(reader, place, index, entries, findings)
        if not any(entry.references[index] for entry in entries):
            message = f"sources names {place}, where no picture has the name of one in {job.images}. Check the name."
            raise UserError.about("sources", message, "no_pairs")
    return entries


def held_out(job: Job, photos: list[Photo]) -> list[Photo]:
    """Return the pairs that are not trained on. They are chosen by content, so renaming files changes nothing."""
    count = job.objective.held_out_count(job.held_out, len(photos))
    return heapq.nsmallest(count, photos, key=lambda photo: photo.digest)


def shown_pairs(job: Job, photos: list[Photo]) -> list[Photo]:
    """Return the pairs that previews and scores use: the held-out ones, or else a few that are trained on."""
    return held_out(job, photos) or heapq.nsmallest(_PAIRS_SHOWN, photos, key=lambda photo: photo.digest)


def _matching(reader: PhotoReader, place: str, entries: list[Entry], findings: Findings) -> dict[str, Entry]:
    """Return, by each entry's file, the picture in `place` that has its name."""
    source = reader.source(place)
    if not isinstance(source, FileSource):
        raise UserError(f"sources is {place}, a data set. Give the data set as images, and its column as sources.")
    folder_findings = Findings()
    sources = {entry.file: entry for entry in source.entries(folder_findings, Concept(images=place))}
    findings += [finding.about(f"{place}/{finding.file}") for finding in folder_findings]
    source_of = pair_names.match([entry.file for entry in entries], list(sources))
    for stray in sorted(sources.keys() - source_of.values()):
        warn_of_stray_source(stray, findings)
    return {file: sources[name] for file, name in source_of.items()}


def _add_references_from(
    reader: PhotoReader, place: str, index: int, entries: list[Entry], findings: Findings
) -> list[Entry]:
    """Give each entry its picture in `place` as the further source with that `index`."""
    source_of = _matching(reader, place, entries, findings)
    changed = []
    for entry in entries:
        references = list(entry.references)
        if entry.file in source_of:
            references[index] = (place, source_of[entry.file].file)
        changed.append(replace(entry, references=tuple(references)))
    return changed


def _add_sources_from(reader: PhotoReader, place: str, entries: list[Entry], findings: Findings) -> list[Entry]:
    """Match the entries to the pictures in `place`. An entry without captions takes those of its source."""
    source_of = _matching(reader, place, entries, findings)
    paired = []
    for entry in entries:
        source = source_of.get(entry.file)
        if source:
            paired.append(replace(entry, before=(place, source.file), captions=entry.captions or source.captions))
        else:
            paired.append(entry)
    return paired


def _why_no_pairs(job: Job, entries: list[Entry]) -> str:
    example = entries[0].file
    images = Path(job.images or "")
    if job.source_folder:
        return f"No picture in {job.source_folder} has the name of one in {images}, such as {example}. Rename them."
    word = job.source_word
    if not word:
        return (
            f"There are no pairs in {images}. Both sides need one name, as in {_LAYOUTS}. Or set sources to the folder"
            " of the before pictures, or to a list of folders if each picture has several."
        )
    known_words = {part for entry in entries for part in _WORD_BREAK.split(entry.file)}
    if images.parent.is_dir():
        known_words.update(os.listdir(images.parent))
    return (
        f'sources is "{word}", which is no folder here, and no subfolder, ending or column in {images}.'
        f'{did_you_mean(word, sorted(known_words - {word}))} Give the folder of the before pictures, or "auto".'
    )
