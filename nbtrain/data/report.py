"""`Report`: what the model will see, and what was noticed on the way."""

from __future__ import annotations

import functools
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import listing
from nbtrain.core.findings import Finding, Level, summarise
from nbtrain.core.text import as_html, counted
from nbtrain.data import pairing
from nbtrain.data.layouts.own_files import MADE_FOR
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader

SHOWN = 48
_CAPTIONS_IN_A_SUMMARY = 3


@dataclass
class Report:
    photos: list[Photo]
    own_class_images: dict[str, list[Photo]]
    """By class prompt."""
    findings: list[Finding]
    triggers: list[str]
    reader: PhotoReader = field(repr=False)

    @property
    def trigger(self) -> str | None:
        """The trigger word, or the first of several."""
        return next(iter(self.triggers), None)

    @property
    def warnings(self) -> list[tuple[str, str]]:
        """The warnings about files, each as (file, message)."""
        return sorted((one.file, one.message) for one in self.findings if one.file and one.level is Level.WARNING)

    @property
    def skipped(self) -> list[tuple[str, str]]:
        """The files that are not used, each as (file, reason)."""
        unused = [one for one in self.findings if one.level is Level.SKIPPED or one.code == "caption_unused"]
        return [(one.file, one.message) for one in unused]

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
            pictures.save_new(
                crop(photo), Path(folder).absolute() / f"{index:04}-{name}{ending}.png", {MADE_FOR: "check"}
            )
            for index, (photo, name) in enumerate(zip(self.photos, names, strict=True))
        ]

    def summary(self) -> str:
        """Return the number of photos, the trigger and a few final captions, to be seen before training."""
        by_caption = {photo.caption: photo for photo in reversed(self.photos)}
        captions = list(dict.fromkeys(photo.caption for photo in self.photos))
        every = max(1, len(captions) // _CAPTIONS_IN_A_SUMMARY)
        shown = captions[::every][:_CAPTIONS_IN_A_SUMMARY]
        lines = [
            f"{by_caption[caption].file}: {textwrap.shorten(caption, 200, placeholder=' ...')}" for caption in shown
        ]
        count = counted(len(self.photos), self._noun())
        if self.triggers:
            heading = f'Training on {count}, with the trigger "{", ".join(self.triggers)}".'
        elif self.reader.job.has_pairs:
            heading = f"Training on {count}."
        else:
            heading = f"Training on {count}, with no trigger word."
        if len(captions) == 1:
            return f'{heading} The caption is "{textwrap.shorten(captions[0], 200, placeholder=" ...")}".'
        return listing(f"{heading} Some of the captions:", lines)

    def remarks(self) -> list[str]:
        """Return the findings as lines to read."""
        return summarise(self.findings)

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
        return f"<p>{as_html(heading)}.</p>{_html_list(self.remarks()[:200])}{grid}"

    def _noun(self) -> str:
        return "pair" if self.reader.job.has_pairs else "photo"

    def _count(self) -> str:
        noun = self._noun()
        named = f' with the trigger "{", ".join(self.triggers)}"' if self.triggers else ""
        if len(self.photos) == 1:
            return f"1 {noun}{named} is"
        return f"{len(self.photos)} {noun}s{named} are"

    def _about(self, photo: Photo) -> str:
        notes = [f"x{photo.repeats}"] * (photo.repeats > 1) + ["held out"] * (photo in self.held_out)
        notes += [f"from {photo.source_picture.file}"] if photo.source_picture else []
        return f" ({', '.join(notes)})" if notes else ""


def _captions(photo: Photo) -> str:
    return " | ".join(photo.captions) + (" (model-written)" if photo.written_by else "")


def _html_list(lines: Sequence[str]) -> str:
    return "<ul>" + "".join(f"<li>{as_html(line)}</li>" for line in lines) + "</ul>" if lines else ""
