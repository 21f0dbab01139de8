"""`Pages`: a project's photos a page at a time, and what can be done to them. Both of the form's grids show this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Level, at_level, summarise
from nbtrain.core.text import counted, fold
from nbtrain.data import pairing
from nbtrain.data.photos import Photo
from nbtrain.data.reading import SMALL_SUBJECT
from nbtrain.data.training_set import Item, TrainingSet
from nbtrain.projects.project import Project

PAGE = 12
_MOST_OTHERS = 6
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
    _matches: list[str] | None = None
    """The names of the photos to show. They outlast an edit, so that a tile does not vanish under the cursor."""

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
        """Return all that a grid shows, as plain values."""
        shown = None if self.project.awaits_photos else self.project.shown
        view = {
            "heading": "",
            "tiles": [],
            "number": 1,
            "last": 1,
            "search": self.search,
            "filter": self.filter,
            "others": [],
            "message": self.message,
            "is_error": self.is_error,
            "offers": {},
            "can_undo": self._undo is not None,
            "folder": str(self.project.photos),
        }
        return view | self._view_of(shown.data) if shown else view

    def change(self, message: str, **settings: Any) -> None:
        """Settings that one of the grid's buttons stands for."""
        before = {name: self.project.settings.draft.settings.get(name) for name in settings}
        self.project.update(**settings)
        self.say(message, undo=functools.partial(self.project.update, **before))

    def _view_of(self, data: TrainingSet) -> dict[str, Any]:
        by_name = {item.name: item for item in (*data.items, *data.excluded_items)}
        duplicates = {one.file: one.message for one in data.findings if one.code == "duplicate"}
        if self._matches is None:
            candidates = data.excluded_items if self.filter == "removed" else data.items
            draft = self.project.settings.draft
            warned_of = {*duplicates, *draft.displaced, *draft.readmitted}
            self._matches = [item.name for item in candidates if self._is_shown(item, warned_of)]
        matches = [by_name[name] for name in self._matches if name in by_name]
        last = max(1, -(-len(matches) // PAGE))
        self.number = min(max(1, self.number), last)
        held_out = pairing.held_out(data.job, data.photos)
        removed = {item.name for item in data.excluded_items}
        tiles = [
            self._tile(item, item.name in removed, duplicates.get(item.name), held_out)
            for item in matches[(self.number - 1) * PAGE : self.number * PAGE]
        ]
        return {
            "heading": _heading(data),
            "tiles": tiles,
            "number": self.number,
            "last": last,
            "others": self._about_other_files(data),
            "offers": _offers(data),
        }

    def _is_shown(self, item: Item, warned_of: set[str]) -> bool:
        """`warned_of` has the photos whose warning is not among their own findings."""
        if self.search and fold(self.search) not in fold(f"{item.name} {item.caption}"):
            return False
        if self.filter == "warnings":
            return item.name in warned_of or bool(at_level(item.findings, Level.ERROR, Level.WARNING))
        return True

    def _about_other_files(self, data: TrainingSet) -> list[str]:
        """Return the findings that are neither on a tile nor under a field."""
        on_tiles = {id(finding) for item in data.items for finding in item.findings}
        others = [
            finding
            for finding in (*self.project.notes, *data.findings)
            if id(finding) not in on_tiles
            and finding.level is not Level.ERROR
            and finding.code not in ("duplicate", "excluded")
        ]
        lines = summarise(others)
        if len(lines) > _MOST_OTHERS:
            return [*lines[:_MOST_OTHERS], f"and {len(lines) - _MOST_OTHERS} more"]
        return lines

    def _tile(self, item: Item, is_removed: bool, duplicate: str | None, held_out: list[Photo]) -> dict[str, Any]:
        warnings = [finding.message for finding in at_level(item.findings, Level.WARNING)]
        if duplicate:
            warnings.append(duplicate)
        if displaced := self.project.settings.draft.displaced.get(item.name):
            warnings.append(f'its file has changed, so your caption no longer applies: "{displaced}"')
        if item.name in self.project.settings.draft.readmitted:
            warnings.append("is in use, since it is not the picture that you removed under this name")
        notes = []
        if item.chosen.written_by:
            notes.append(f"Written by {item.chosen.written_by}")
        if item.photo in held_out:
            notes.append("Held out, for previews and scores")
        return {
            "key": f"{item.scanned.concept.images}/{item.name}",
            "file": item.name,
            "picture": item.scanned.picture.thumbnail,
            "caption": item.caption,
            "note": ". ".join(notes),
            "errors": [finding.message for finding in at_level(item.findings, Level.ERROR)],
            "warnings": warnings,
            "removed": is_removed,
        }


def _heading(data: TrainingSet) -> str:
    if not data.items and not data.excluded_items:
        return ""
    heading = f"{counted(len(data.items), 'pair' if data.job.has_pairs else 'photo')}, as the model will see them"
    return f"{heading}; {len(data.excluded_items)} removed." if data.excluded_items else f"{heading}."


def _offers(data: TrainingSet) -> dict[str, str]:
    """Return the buttons that would do something now, by action. They are about a subject, which pairs have not."""
    job = data.job
    if job.has_pairs:
        return {}
    offers = {}
    lacking = [item for item in data.items if item.photo and item.chosen.origin in ("prompt", "folder")]
    if lacking:
        verb = "Tag" if job.caption_model == "wd" else "Caption"
        offers["caption"] = f"{verb} {counted(len(lacking), 'photo')}"
    if job.masks in (None, "auto") and any(not photo.mask for photo in data.photos):
        offers["mask"] = "Mask the subject"
    if not job.crop_to_subject and any(finding.code == SMALL_SUBJECT for finding in data.findings):
        offers["crop"] = "Crop to the subject"
    return offers
