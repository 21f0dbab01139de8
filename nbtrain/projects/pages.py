"""`Pages`: a project's photos a page at a time, and what can be done to them. Both of the form's grids show this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.core.text import counted, fold
from nbtrain.data import pairing
from nbtrain.data.photos import Photo
from nbtrain.data.reading import SMALL_SUBJECT
from nbtrain.data.remarks import summed_up
from nbtrain.projects.catalog import Tile
from nbtrain.projects.project import Project

PAGE = 12
FILTERS = {"all": "All photos", "warnings": "With warnings", "removed": "Removed"}


@dataclass
class Pages:
    project: Project
    number: int = 1
    search: str = ""
    filter: str = "all"
    message: str = ""
    is_error: bool = False
    _undo: Callable[[], object] | None = None
    _matches: list[Tile] | None = None
    """Kept while captions are edited, so that a tile does not vanish under the cursor."""

    def say(self, message: str, is_error: bool = False, undo: Callable[[], object] | None = None) -> None:
        self.message, self.is_error, self._undo = message, is_error, undo

    def show(self, number: int | None = None, search: str | None = None, filter: str | None = None) -> None:
        """Also catches up with a scan."""
        if (search, filter) != (None, None):
            self.number = 1
        self.number = number or self.number
        self.search = self.search if search is None else search
        self.filter = filter if filter in FILTERS else self.filter
        self._matches = None

    def edit(self, file: str, caption: str) -> None:
        self.project.edit_captions({file: caption})
        self.say("")

    def remove(self, file: str) -> None:
        self.project.exclude(file)
        self.say(f"{file} is left out. Its file stays where it is.", undo=functools.partial(self.restore, file))
        self.show()

    def restore(self, file: str) -> None:
        self.project.exclude(file, False)
        self.say(f"{file} is back.")
        self.show()

    def replace(self, old: str, new: str) -> None:
        if not old:
            raise UserError("Type the text to find in the captions first.")
        before = self.project.replace_in_captions(lambda caption: caption.replace(old, new))
        undo = functools.partial(self.project.edit_captions, before) if before else None
        self.say(f"Changed {counted(len(before), 'caption')}.", undo=undo)
        self.show()

    def undo(self) -> None:
        undo = self._undo
        self.say("Undone." if undo else "")
        if undo:
            undo()
        self.show()

    def view(self) -> dict[str, Any]:
        project, job = self.project, self.project.shown_job
        tiles, excluded = project.catalog.tiles if job else [], set(job.excluded if job else ())
        if self._matches is None or not job:
            self._matches = [tile for tile in tiles if job and self._is_shown(tile, job, excluded)]
        last = max(1, -(-len(self._matches) // PAGE))
        self.number = min(max(1, self.number), last)
        shown = self._matches[(self.number - 1) * PAGE : self.number * PAGE]
        removed, findings = sum(tile.is_in(excluded) for tile in tiles), project.catalog.findings
        displaced = project.settings.draft.displaced
        others = [*project.notes, *summed_up(findings.warnings, findings.skipped)]
        noun = "pair" if job and job.has_pairs else "photo"
        held_out = pairing.held_out(job, project.catalog.photos(job)) if job and job.has_pairs else []
        heading = f"{counted(len(tiles) - removed, noun)}, as the model will see them" if tiles else ""
        return {
            "heading": heading and heading + (f"; {removed} removed." if removed else "."),
            "tiles": [self._described(tile, job, excluded, displaced, held_out) for tile in shown if job],
            "number": self.number,
            "last": last,
            "search": self.search,
            "filter": self.filter,
            "others": others[:6] + ([f"and {len(others) - 6} more"] if len(others) > 6 else []),
            "message": self.message,
            "is_error": self.is_error,
            "offers": self._offers(job, [tile for tile in tiles if not tile.is_in(excluded)]) if job else {},
            "can_undo": self._undo is not None,
            "folder": str(project.photos),
        }

    def _offers(self, job: Job, tiles: list[Tile]) -> dict[str, str]:
        """The buttons that would do something now, by action. They are about a subject, which pairs have not."""
        offers, whole = {}, [tile for tile in tiles if tile.look.photo and not job.has_pairs]
        if lacking := sum(not (chosen := tile.chosen(job)).is_the_users and not chosen.written_by for tile in whole):
            offers["caption"] = f"{'Tag' if job.caption_model == 'wd' else 'Caption'} {counted(lacking, 'photo')}"
        can_mask = job.masks in (None, "auto") and any(tile.look.photo and not tile.look.photo.mask for tile in whole)
        if can_mask:
            offers["mask"] = "Mask the subject"
        if not job.crop_to_subject and any(
            one.startswith(SMALL_SUBJECT) for tile in whole for one in tile.look.warnings
        ):
            offers["crop"] = "Crop to the subject"
        return offers

    def change(self, message: str, **settings: Any) -> None:
        """Settings that one of the grid's buttons stands for."""
        before = {name: self.project.settings.draft.settings.get(name) for name in settings}
        self.project.update(**settings)
        self.say(message, undo=functools.partial(self.project.update, **before))

    def _is_shown(self, tile: Tile, job: Job, excluded: set[str]) -> bool:
        if tile.is_in(excluded) != (self.filter == "removed"):
            return False
        if self.search and fold(self.search) not in fold(f"{tile.file} {tile.caption(job)}"):
            return False
        return self.filter != "warnings" or any(self.project.catalog.judge(tile, job, excluded))

    def _described(
        self, tile: Tile, job: Job, excluded: set[str], displaced: dict[str, str], held_out: list[Photo]
    ) -> dict[str, Any]:
        errors, warnings = self.project.catalog.judge(tile, job, excluded)
        if tile.file in displaced:
            warnings.append(f'its file has changed, so your caption no longer applies: "{displaced[tile.file]}"')
        notes = [f"Written by {writer}"] if (writer := tile.chosen(job).written_by) else []
        notes += ["Held out, for previews and scores"] * (tile.photo(job) in held_out)
        return {
            "key": f"{tile.concept.images}/{tile.file}",
            "file": tile.file,
            "picture": tile.look.thumbnail,
            "caption": tile.caption(job),
            "note": ". ".join(notes),
            "errors": errors,
            "warnings": warnings,
            "removed": tile.is_in(excluded),
        }
