"""Show the result of checking a job: what the model will see, and what was noticed about the files."""

from __future__ import annotations

import functools
import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import listing
from nbtrain.core.findings import Finding, Level, at_level, summarise
from nbtrain.core.text import as_html, counted, safe_name
from nbtrain.data import pairing
from nbtrain.data.layouts.own_files import MADE_FOR
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader

SHOWN = 48
_CAPTIONS_IN_A_SUMMARY = 3


@dataclass
class Report:
    """What `nbtrain.check` returns. It prints as a list of the photos, and shows as a grid in a notebook."""

    photos: list[Photo]
    own_class_images: dict[str, list[Photo]]
    """The user's own class images, by class prompt."""
    findings: list[Finding]
    triggers: list[str]
    reader: PhotoReader = field(repr=False)

    @property
    def trigger(self) -> str | None:
        """Return the trigger word, or the first of several."""
        return next(iter(self.triggers), None)

    @property
    def warnings(self) -> list[tuple[str, str]]:
        """Return the warnings about files, each as (file, message)."""
        warnings = at_level(self.findings, Level.WARNING)
        return sorted((finding.file, finding.message) for finding in warnings if finding.file)

    @property
    def skipped(self) -> list[tuple[str, str]]:
        """Return the files that are not used, each as (file, reason)."""
        return [
            (finding.file, finding.message)
            for finding in self.findings
            if finding.level is Level.SKIPPED or finding.code == "caption_unused"
        ]

    def crop(self, photo: Photo) -> Image.Image:
        """Return a photo as the model will see it: scaled and cropped to its bucket."""
        return self.reader.crop(photo)

    def source_crop(self, pair: Photo) -> Image.Image:
        """Return a pair's source as the model will see it: the same part as `crop`, at the same size."""
        return self.reader.source_crop(pair)

    @functools.cached_property
    def held_out(self) -> list[Photo]:
        """Return those of `photos` that are pairs held out of training."""
        return pairing.held_out(self.reader.job, self.photos)

    def sheet(self) -> Image.Image:
        """Return a contact sheet of the first crops, with their masks and captions."""
        tiles = []
        for photo in self.photos[:SHOWN]:
            tiles.append((self.reader.shown(photo), [photo.file + self._notes(photo), _captions(photo)]))
        return pictures.contact_sheet(tiles)

    def save(self, folder: str | os.PathLike[str], sources: bool = False) -> list[Path]:
        """Write every crop, or with `sources` every pair's source, as a PNG, and return the files.

        A file that is already there with other pixels is never replaced.
        """
        files = []
        for index, photo in enumerate(self.photos):
            name = f"{index:04}-" + safe_name(Path(photo.file).stem, "_")[:40]
            if sources:
                image = self.source_crop(photo)
                name += "-source"
            else:
                image = self.crop(photo)
            files.append(pictures.save_new(image, Path(folder).absolute() / f"{name}.png", {MADE_FOR: "check"}))
        return files

    def summary(self) -> str:
        """Return the number of photos, the trigger and a few final captions, to be seen before training."""
        count = counted(len(self.photos), self.reader.job.objective.noun)
        if self.triggers:
            heading = f'Training on {count}, with the trigger "{", ".join(self.triggers)}".'
        elif not self.reader.job.objective.has_subject:
            heading = f"Training on {count}."
        else:
            heading = f"Training on {count}, with no trigger word."

        first_file_with: dict[str, str] = {}
        for photo in self.photos:
            first_file_with.setdefault(photo.caption, photo.file)
        captions = list(first_file_with)
        if len(captions) == 1:
            return f'{heading} The caption is "{_shortened(captions[0])}".'
        stride = max(1, len(captions) // _CAPTIONS_IN_A_SUMMARY)
        examples = captions[::stride][:_CAPTIONS_IN_A_SUMMARY]
        lines = [f"{first_file_with[caption]}: {_shortened(caption)}" for caption in examples]
        return listing(f"{heading} Some of the captions:", lines)

    def remarks(self) -> list[str]:
        """Return the findings as lines to read, with one line for many files that have the same finding."""
        return summarise(self.findings)

    def __repr__(self) -> str:
        rows = [
            f"{photo.file}  {photo.bucket[0]}x{photo.bucket[1]}{self._notes(photo)}  {_captions(photo)}"
            for photo in self.photos
        ]
        text = listing(f"{self._heading()}:", rows, most=SHOWN)
        remarks = self.remarks()
        if remarks:
            text += "\n" + listing("Worth a look:", remarks)
        return text

    def _repr_html_(self) -> str:
        heading = self._heading()
        if len(self.photos) > SHOWN:
            heading += f"; the first {SHOWN} are shown"
        page = f"<p>{as_html(heading)}.</p>"
        items = [f"<li>{as_html(remark)}</li>" for remark in self.remarks()[:200]]
        if items:
            page += f"<ul>{''.join(items)}</ul>"
        tiles = []
        for photo in self.photos[:SHOWN]:
            tiles.append((self.reader.shown(photo), f"{photo.file}{self._notes(photo)}\n{_captions(photo)}"))
        tile_width = 260 if self.reader.job.objective.takes_source else 160
        return page + pictures.html_grid(tiles, tile_width)

    def _heading(self) -> str:
        """Return words such as '5 photos with the trigger "sks" are ready'."""
        subject = counted(len(self.photos), self.reader.job.objective.noun)
        if self.triggers:
            subject += f' with the trigger "{", ".join(self.triggers)}"'
        if len(self.photos) == 1:
            return f"{subject} is ready"
        return f"{subject} are ready"

    def _notes(self, photo: Photo) -> str:
        """Return what follows a photo's name, such as " (x10, held out)"."""
        notes = []
        if photo.repeats > 1:
            notes.append(f"x{photo.repeats}")
        if photo in self.held_out:
            notes.append("held out")
        if photo.source_picture:
            notes.append("from " + " and ".join(source.file for source in photo.source_pictures))
        if not notes:
            return ""
        return f" ({', '.join(notes)})"


def _captions(photo: Photo) -> str:
    text = " | ".join(photo.captions)
    if photo.written_by:
        text += " (model-written)"
    return text


def _shortened(caption: str) -> str:
    return textwrap.shorten(caption, 200, placeholder=" ...")
