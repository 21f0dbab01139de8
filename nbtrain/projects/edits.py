"""Keep a project's caption edits true to its photos and its name, when those change."""

from __future__ import annotations

from typing import Any

from nbtrain.data.captions import replace_word
from nbtrain.projects.catalog import Tile
from nbtrain.projects.draft import Draft


def follow_the_pictures(draft: Draft, tiles: list[Tile]) -> None:
    """An edit or a removal belongs to a picture, and not to whichever file has its name."""
    captions, excluded = dict(draft.settings.get("captions", {})), list(draft.settings.get("excluded", []))
    present: dict[str, set[str]] = {}
    for tile in tiles:
        present.setdefault(tile.file, set()).update([tile.look.photo.digest] if tile.look.photo else [])
    for file, mark in list(draft.marks.items()):
        if file in captions and mark not in present.get(file, ()):
            draft.parked[mark] = captions[file]
        if present.get(file) and mark not in present[file]:
            del draft.marks[file]
            captions.pop(file, None)
            excluded = [name for name in excluded if name != file]
    for file, marks in present.items():
        for mark in marks & draft.parked.keys():
            captions.setdefault(file, draft.parked.pop(mark))
        if len(marks) == 1 and (file in captions or file in excluded):
            draft.marks.setdefault(file, min(marks))
    _put(draft, "captions", captions)
    _put(draft, "excluded", excluded)


def follow_the_name(draft: Draft, tiles: list[Tile]) -> None:
    """Where the photos' own captions have the name that was given up, an edit has the new one."""
    if not (tiles and draft.former_name and (name := draft.name.strip())):
        return
    renamed = {
        tile.file: (tile.entry.caption, replace_word(tile.entry.caption, draft.former_name, name)) for tile in tiles
    }
    edits = {file: new for file, (old, new) in renamed.items() if new != old} | draft.settings.get("captions", {})
    # After a change back, an edit may say what the photo's own caption says.
    _put(draft, "captions", {file: text for file, text in edits.items() if text != renamed.get(file, [None])[0]})
    draft.former_name = ""


def _put(draft: Draft, name: str, value: Any) -> None:
    if value:
        draft.settings[name] = value
    else:
        draft.settings.pop(name, None)
