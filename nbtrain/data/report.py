"""`Report`: what the model will see, and what was noticed on the way."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import listing
from nbtrain.core.text import as_html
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

    def sheet(self) -> Image.Image:
        """A contact sheet of the first crops, under their masks and with their captions."""
        shown = self.photos[:SHOWN]
        return pictures.contact_sheet([(self.reader.shown(photo), [photo.file, _captions(photo)]) for photo in shown])

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write every crop as a PNG. A file that is already there with other pixels is never replaced."""
        names = [re.sub(r"[^\w-]+", "_", Path(photo.file).stem)[:40] for photo in self.photos]
        return [
            pictures.save_new(self.crop(photo), Path(folder).absolute() / f"{index:04}-{name}.png")
            for index, (photo, name) in enumerate(zip(self.photos, names, strict=True))
        ]

    def remarks(self) -> list[str]:
        return [*self.notes, *summed_up(self.warnings, self.skipped)]

    def __repr__(self) -> str:
        rows = [
            f"{photo.file}  {photo.bucket[0]}x{photo.bucket[1]}{_times(photo)}  {_captions(photo)}"
            for photo in self.photos
        ]
        remarks = [listing("Worth a look:", self.remarks())] if self.remarks() else []
        return "\n".join([listing(f"{self._count()} ready:", rows, most=SHOWN), *remarks])

    def _repr_html_(self) -> str:
        shown = self.photos[:SHOWN]
        tiles = [(self.reader.shown(photo), f"{photo.file}{_times(photo)}\n{_captions(photo)}") for photo in shown]
        heading = f"{self._count()} ready"
        if len(self.photos) > SHOWN:
            heading += f"; the first {SHOWN} are shown"
        return f"<p>{heading}.</p>{_html_list(self.remarks()[:200])}{pictures.html_grid(tiles)}"

    def _count(self) -> str:
        return "1 photo is" if len(self.photos) == 1 else f"{len(self.photos)} photos are"


def _times(photo: Photo) -> str:
    return f" (x{photo.repeats})" if photo.repeats > 1 else ""


def _captions(photo: Photo) -> str:
    return " | ".join(photo.captions) + (" (model-written)" if photo.written_by else "")


def _html_list(lines: Sequence[str]) -> str:
    return "<ul>" + "".join(f"<li>{as_html(line)}</li>" for line in lines) + "</ul>" if lines else ""
