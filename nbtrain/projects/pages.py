"""`Pages`: a project's photos a page at a time, and what can be done to them."""

from __future__ import annotations

import functools
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbtrain.auditing.measures import Measures
from nbtrain.core.errors import UserError
from nbtrain.core.findings import Level, at_level, summarise
from nbtrain.core.text import counted
from nbtrain.data import pairing
from nbtrain.data.captions.triggers import has_word
from nbtrain.data.photos import Photo
from nbtrain.data.reading import SMALL_SUBJECT
from nbtrain.data.training_set import Item, TrainingSet
from nbtrain.projects.close_up import CloseUp
from nbtrain.projects.grid_audit import GridAudit
from nbtrain.projects.project import Project

PAGE = 12
_MOST_OTHERS = 6
_WORTH_A_LOOK = (Level.ERROR, Level.WARNING)
FILTERS = {"all": "All photos", "warnings": "With warnings", "audit": "Flagged by the audit", "removed": "Removed"}


@dataclass
class Pages:
    """The state of the photo grid: its page, its search, and its last message with an Undo."""

    project: Project
    number: int = 1
    search: str = ""
    filter: str = "all"
    message: str = ""
    is_error: bool = False
    audit: GridAudit = field(default_factory=GridAudit)
    _undo: Callable[[], object] | None = None
    _matches: list[str] | None = None
    """The names of the photos to show. They outlast an edit, so that a tile does not vanish under the cursor."""

    def say(self, message: str, is_error: bool = False, undo: Callable[[], object] | None = None) -> None:
        """Show a message above the grid, with an Undo button if `undo` is given."""
        self.message = message
        self.is_error = is_error
        self._undo = undo

    def show(self, number: int | None = None, search: str | None = None, filter: str | None = None) -> None:
        """Go to a page, a search or a filter, and list the matching photos anew."""
        if search is not None or filter is not None:
            self.number = 1
        if number:
            self.number = number
        if search is not None:
            self.search = search
        if filter in FILTERS:
            self.filter = filter
        self._matches = None

    @property
    def is_narrowed(self) -> bool:
        """Return whether a search or a filter hides some photos."""
        return bool(self.search.strip()) or self.filter != "all"

    def edit(self, file: str, caption: str) -> None:
        """Give one photo a new caption."""
        self.project.edit_captions({file: caption})
        self.say("")

    def remove(self, file: str) -> None:
        """Leave a photo out of the job."""
        self.project.exclude(file)
        self.say(f"{file} is left out. Its file stays where it is.", undo=functools.partial(self.restore, file))
        self.show()

    def restore(self, file: str) -> None:
        """Put a removed photo back."""
        self.project.exclude(file, False)
        self.say(f"{file} is back.")
        self.show()

    def replace(self, old: str, new: str) -> None:
        """Change the captions of the photos that the search and the filter show, on every page."""
        if not old:
            raise UserError("Type the text to find in the captions first.")
        self.project.read_on()  # a model's caption is known only by its picture
        shown = self.project.shown
        names: set[str] = set()
        if shown:
            names = set(self._matching(shown.data))
        before = self.project.replace_in_captions(lambda caption: caption.replace(old, new), names)
        message = f"Changed {counted(len(before), 'caption')}"
        if self.is_narrowed:
            message += f" of the {len(names)} that are shown"
        undo = None
        if before:
            undo = functools.partial(self.project.edit_captions, before)
        self.say(f"{message}.", undo=undo)
        self.show()

    def rename(self, name: str) -> None:
        """Give the subject a new name, and say in how many captions that has taken the old one's place."""
        project = self.project
        before = project.settings.draft
        old = before.answers()["name"].strip()
        captions = {item.name: item.caption for item in project.items if item.chosen.origin == "user"}
        project.answer("name", name)
        project.look(seconds=0)
        after = {item.name: item.caption for item in project.items if item.name in captions}
        changed = [file for file, caption in after.items() if caption != captions[file]]
        others = [file for file, caption in after.items() if old and name.strip() and has_word(caption, old)]
        if not changed and not others:
            return
        message = f"The name has changed in {counted(len(changed), 'caption')}."
        if others:
            message += f' In {len(others)}, "{old}" stays where it may mean something else. Search finds them.'
        self.say(message, undo=project.undo_since(before))

    def show_audit(self, measures: dict[str, Measures]) -> None:
        """Put the audit's findings on the tiles, and show only the photos that have any."""
        self.audit.add(measures)
        shown = self.project.shown
        assert shown
        audit = self.audit.of(shown.data)
        self.say(audit.summary())
        self.show(search="", filter="audit" if any(finding.file for finding in audit.findings) else "all")

    def close_up(self, file: str) -> CloseUp:
        """Return one photo, to look at and to paint its mask."""
        shown = self.project.shown
        if not shown:
            raise UserError("Mend the setting that is marked in red first.")
        return CloseUp(shown.data, file)

    def undo(self) -> None:
        """Take back the change that the last message is about."""
        undo = self._undo
        self.say("")
        if undo:
            self.say("Undone.")
            undo()
        self.show()

    def view(self) -> dict[str, Any]:
        """Return all that a grid shows, as plain values."""
        view = {
            "heading": "",
            "matches": "",
            "pending": 0,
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
        if self.project.awaits_photos:
            return view
        shown = self.project.shown
        if not shown:
            return view
        unread = [item.scanned for item in self._on_this_page(shown.data) if item.scanned.picture.is_pending]
        if unread:
            self.project.read_on(0, first=unread)
            shown = self.project.shown or shown
        return view | self._view_of(shown.data)

    def crop(self) -> None:
        """Crop the photos to their subject."""
        self.change("The photos are cropped to their subject.", crop_to_subject=True)

    def change(self, message: str, **settings: Any) -> None:
        """Change the settings that one of the grid's buttons stands for, and offer Undo."""
        before = {name: self.project.settings.draft.settings.get(name) for name in settings}
        self.project.update(**settings)
        self.say(message, undo=functools.partial(self.project.update, **before))

    def _view_of(self, data: TrainingSet) -> dict[str, Any]:
        view: dict[str, Any] = {}
        held_out = []
        if not data.pending:  # these depend on all photos
            held_out = pairing.held_out(data.job, data.photos)
            view["offers"] = _offers(data)
            if self.audit.lacks_any(data):
                view["offers"]["audit"] = "Audit the photos"
        if self.is_narrowed:
            view["matches"] = f"{len(self._matching(data))} found"

        duplicates = {one.file: one.message for one in data.findings if one.code == "duplicate"}
        removed = {item.name for item in data.excluded_items}
        doubts = self.audit.by_file(data)
        tiles = []
        for item in self._on_this_page(data):
            # The audit knows which of two duplicates is the worse.
            remarks = doubts.get(item.name, [])
            if item.name in duplicates and not self.audit.has_seen(item):
                remarks = [duplicates[item.name]]
            tiles.append(self._tile(item, item.name in removed, remarks, held_out))
        return view | {
            "heading": _heading(data),
            "pending": data.pending,
            "tiles": tiles,
            "number": self.number,
            "last": self._last_page(data),
            "others": self._about_other_files(data),
        }

    def _on_this_page(self, data: TrainingSet) -> list[Item]:
        by_name = {item.name: item for item in (*data.items, *data.excluded_items)}
        self.number = min(max(1, self.number), self._last_page(data))
        names = self._matching(data)[(self.number - 1) * PAGE : self.number * PAGE]
        return [by_name[name] for name in names if name in by_name]

    def _last_page(self, data: TrainingSet) -> int:
        return max(1, math.ceil(len(self._matching(data)) / PAGE))

    def _matching(self, data: TrainingSet) -> list[str]:
        """Return the names of the photos that the search and the filter show, in order."""
        if self._matches is not None:
            return self._matches
        items = list(data.items)
        if self.filter == "removed":
            items = list(data.excluded_items)
        elif self.filter == "audit":
            doubts = self.audit.by_file(data)
            items = [one for one in items if one.name in doubts]
        elif self.filter == "warnings":
            draft = self.project.settings.draft
            warned_of = {one.file for one in data.findings if one.code == "duplicate"}
            warned_of |= {*draft.displaced, *draft.readmitted, *self.audit.by_file(data)}
            items = [one for one in items if one.name in warned_of or at_level(one.findings, *_WORTH_A_LOOK)]
        words = _plain(self.search).split()
        if words:
            items = [item for item in items if _has_all(item, words)]
        items.sort(key=lambda item: (item.scanned.concept_number, _natural_order(item.name)))
        self._matches = [item.name for item in items]
        return self._matches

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
        lines = [*self.audit.by_file(data).get("", []), *summarise(others)]
        if len(lines) > _MOST_OTHERS:
            return [*lines[:_MOST_OTHERS], f"and {len(lines) - _MOST_OTHERS} more"]
        return lines

    def _tile(self, item: Item, is_removed: bool, remarks: list[str], held_out: list[Photo]) -> dict[str, Any]:
        warnings = [finding.message for finding in at_level(item.findings, Level.WARNING)]
        warnings += [remark for remark in remarks if remark not in warnings]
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


def _has_all(item: Item, words: list[str]) -> bool:
    text = _plain(f"{item.name} {item.caption}")
    return all(word in text for word in words)


def _plain(text: str) -> str:
    """Return the text without letter case and accents."""
    return "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))


@functools.lru_cache(maxsize=2**15)
def _natural_order(name: str) -> tuple[str, ...]:
    """Return a key by which 8.jpg sorts before 79.jpg."""
    return tuple(part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name.casefold()))


def _heading(data: TrainingSet) -> str:
    if not data.items and not data.excluded_items:
        return ""
    heading = f"{counted(len(data.items), data.job.objective.noun)}, as the model will see them"
    if data.excluded_items:
        heading += f"; {len(data.excluded_items)} removed"
    if data.pending:
        return f"{heading}. {data.pending} are still being read."
    return f"{heading}."


def _offers(data: TrainingSet) -> dict[str, str]:
    """Return the buttons that would do something now, by action. All of them need a subject."""
    job = data.job
    if not job.objective.has_subject:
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
