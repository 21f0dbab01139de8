"""`Report`: what the model will see, and what was noticed on the way."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import listing
from nbtrain.core.text import as_html
from nbtrain.data import pairing
from nbtrain.data.photos import Photo
from nbtrain.data.remarks import summed_up
from nbtrain.data.sources import PhotoReader

SHOWN = 48


@dataclass
class Report:
    photos: list[Photo]
    own_class_images: dict[str, list[Photo]]
    """By class prompt."""
    warnings: list[tuple[str, str]]
    skipped: list[tuple[str, str]]
    reader: PhotoReader = field(repr=False)
    notes: list[str] = field(default_factory=list)
    """About the job's other settings."""

    def crop(self, photo: Photo) -> Image.Image:
        return self.reader.crop(photo)

    def source_crop(self, pair: Photo) -> Image.Image:
        return self.reader.source_crop(pair)

    @functools.cached_property
    def held_out(self) -> list[Photo]:
        """Of `photos`, the pairs that are not trained on."""
        return pairing.held_out(self.reader.job, self.photos)

    def sheet(self) -> Image.Image:
        """A contact sheet of the first crops, under their masks and with their captions."""
        shown = self.photos[:SHOWN]
        return pictures.contact_sheet(
            [(self.reader.shown(photo), [photo.file + self._about(photo), _captions(photo)]) for photo in shown]
        )

    def save(self, folder: str | os.PathLike[str], sources: bool = False) -> list[Path]:
        """Write every crop, or its source, as a PNG. A file that is there with other pixels is never replaced."""
        crop, ending = (self.source_crop, "-source") if sources else (self.crop, "")
        names = [re.sub(r"[^\w-]+", "_", Path(photo.file).stem)[:40] for photo in self.photos]
        return [
            pictures.save_new(crop(photo), Path(folder).absolute() / f"{index:04}-{name}{ending}.png")
            for index, (photo, name) in enumerate(zip(self.photos, names, strict=True))
        ]

    def remarks(self) -> list[str]:
        return [*self.notes, *summed_up(self.warnings, self.skipped)]

    def __repr__(self) -> str:
        rows = [
            f"{photo.file}  {photo.bucket[0]}x{photo.bucket[1]}{self._about(photo)}  {_captions(photo)}"
            for photo in self.photos
        ]
        remarks = [listing("Worth a look:", self.remarks())] if self.remarks() else []
        return "\n".join([listing(f"{self._count()} ready:", rows, most=SHOWN), *remarks])

    def _repr_html_(self) -> str:
        shown = self.photos[:SHOWN]
        tiles = [(self.reader.shown(photo), f"{photo.file}{self._about(photo)}\n{_captions(photo)}") for photo in shown]
        heading = f"{self._count()} ready"
        if len(self.photos) > SHOWN:
            heading += f"; the first {SHOWN} are shown"
        grid = pictures.html_grid(tiles, 260 if self.reader.job.has_pairs else 160)
        return f"<p>{heading}.</p>{_html_list(self.remarks()[:200])}{grid}"

    def _count(self) -> str:
        noun = "pair" if self.reader.job.has_pairs else "photo"
        return f"1 {noun} is" if len(self.photos) == 1 else f"{len(self.photos)} {noun}s are"

    def _about(self, photo: Photo) -> str:
        notes = [f"x{photo.repeats}"] * (photo.repeats > 1) + ["held out"] * (photo in self.held_out)
        notes += [f"from {photo.source_picture.file}"] if photo.source_picture else []
        return f" ({', '.join(notes)})" if notes else ""


def _captions(photo: Photo) -> str:
    return " | ".join(photo.captions) + (" (model-written)" if photo.written_by else "")


def _html_list(lines: Sequence[str]) -> str:
    return "<ul>" + "".join(f"<li>{as_html(line)}</li>" for line in lines) + "</ul>" if lines else ""
