"""Remember, in the run's folder, which pictures a dry run showed and which of them the user left out."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.files import read_json, write_json
from nbtrain.core.remedies import Remedy
from nbtrain.publishing.gallery import MAX_PICTURES, Gallery, require_room
from nbtrain.runs.manifest import Entry

FILE = "push-gallery.json"


class _Picture(BaseModel):
    file: str
    """Relative to the run if it lies there, so that the run can move."""
    pixels: str
    """A hash of its pixels."""
    was_added: bool = False
    """The user named it, so it is offered even if it is not a default choice."""


@dataclass(frozen=True)
class Selection:
    """The offered pictures, split into those that are ticked and those that the user left out."""

    gallery: Gallery
    left_out: Gallery


class GalleryChoice(BaseModel):
    """The stored choices of one run. A picture is known by its pixels, so a copy of an unticked one stays out too."""

    run: Path = Field(exclude=True)
    offered: dict[str, list[_Picture]] = {}
    """For each exported step, the pictures that were last shown."""
    unticked: list[str] = []
    """The pixel hashes of the pictures that the user left out."""

    @classmethod
    def load(cls, run: Path) -> Self:
        """Return the run's stored choices, or empty ones. Raise `UserError` if their file is damaged."""
        if not os.path.lexists(run / FILE):
            return cls(run=run)
        try:
            return cls(**read_json(run / FILE), run=run)
        except (ValueError, TypeError, RecursionError, IsADirectoryError):
            raise UserError(
                f"{run / FILE} is damaged, so it is not known which pictures you left out. Delete it, and choose again."
            ) from None

    def save(self) -> None:
        """Write the choices to the run's folder."""
        write_json(self.run / FILE, self.model_dump(mode="json"))

    def has_offered(self, weights: Entry) -> bool:
        """Return whether pictures were already offered for this exported step."""
        return _key(weights) in self.offered

    def offer(self, weights: Entry, default: Gallery) -> None:
        """Offer the pictures that the user has added, and then as many of `default` as there is room for."""
        earlier = self.offered.get(_key(weights), [])
        offered = [picture for picture in earlier if picture.was_added and self._prompt(picture) is not None]
        for file in default:
            picture = self._picture(file)
            ticked = [one for one in offered if one.pixels not in self.unticked]
            if len(ticked) < MAX_PICTURES and all(one.file != picture.file for one in offered):
                offered.append(picture)
        self.offered[_key(weights)] = offered

    def choose(self, weights: Entry, gallery: Gallery) -> None:
        """Tick the pictures of `gallery`, in its order, and untick all others that were offered."""
        earlier = {picture.file: picture for picture in self.offered[_key(weights)]}
        chosen = []
        for file in gallery:
            picture = self._picture(file)
            before = earlier.pop(picture.file, None)
            picture.was_added = before is None or before.was_added
            chosen.append(picture)
        ticked = {picture.pixels for picture in chosen}
        others = [picture for picture in earlier.values() if picture.pixels not in ticked]
        self.offered[_key(weights)] = chosen + others
        self.unticked = sorted({*self.unticked, *(picture.pixels for picture in others)} - ticked)

    def set_ticked(self, file: Path, is_ticked: bool) -> None:
        """Put a picture back in the gallery, or leave it out, for every step."""
        pixels = self._picture(file).pixels
        self.unticked = [one for one in self.unticked if one != pixels]
        if not is_ticked:
            self.unticked.append(pixels)

    def selection(self, weights: Entry) -> Selection:
        """Sort the offered pictures by their ticks. Raise `UserError` if a ticked one is no longer as it was shown."""
        selection = Selection({}, {})
        for picture in self.offered[_key(weights)]:
            file = self.run / picture.file
            prompt = self._prompt(picture)
            if picture.pixels in self.unticked:
                if prompt is not None:
                    selection.left_out[file] = prompt
            elif prompt is None:
                raise UserError(
                    f"{file} was in the gallery that you were shown, and has since changed or gone."
                    f" {Remedy.SEE_GALLERY}"
                )
            else:
                selection.gallery[file] = prompt
        require_room(selection.gallery)
        return selection

    def _picture(self, file: Path) -> _Picture:
        name = file.relative_to(self.run) if file.is_relative_to(self.run) else file
        return _Picture(file=name.as_posix(), pixels=pictures.pixel_hash(file))

    def _prompt(self, picture: _Picture) -> str | None:
        """Return the prompt in the picture's file, or None if the file no longer holds that picture."""
        file = self.run / picture.file
        if pictures.pixel_hash(file) != picture.pixels:
            return None
        return pictures.notes(file).get("prompt")


def _key(weights: Entry) -> str:
    return f"step {weights.step} of {weights.segment_id}"
