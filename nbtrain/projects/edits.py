"""Keep a project's caption edits and removals true to its photos and its name, when those change."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from nbtrain.core.files import digest
from nbtrain.data.captions import replace_word
from nbtrain.projects.catalog import Tile
from nbtrain.projects.draft import Draft, Mark, Parked

_LARGEST_DIFFERENCE = 10
_SKETCH_STEP = 29  # of a signature's 432 bytes: 15, from all over it and of all three colours


def mark(draft: Draft, tiles: Iterable[Tile]) -> None:
    draft.marks |= {tile.file: _mark_of(tile) for tile in tiles}


def follow_the_pictures(draft: Draft, tiles: list[Tile]) -> None:
    """An edit or a removal belongs to a picture, and not to whichever file has its name."""
    captions, excluded, now = draft.captions, draft.excluded, {tile.file: _mark_of(tile) for tile in tiles}
    digests = {one.digest for one in now.values()}
    for file, then in list(draft.marks.items()):
        if file in now and _is_the_same_picture(then, now[file]):
            is_rewritten = then.caption != now[file].caption and then.reading == now[file].reading
            if is_rewritten and file in captions:  # its caption file is the later word
                draft.displaced[file] = captions.pop(file)
        # While a picture is merely missing, as on a fresh machine, the job stays as it is.
        elif (file in now or then.digest in digests) and (file in captions or file in excluded):
            draft.parked[then.digest] = Parked(captions.get(file, ""), file in excluded)
            if file in now and file in captions and then.digest not in digests:
                draft.displaced[file] = captions[file]
            captions.pop(file, None)
            excluded = [name for name in excluded if name != file]
    for file, one in now.items():
        if one.digest and (parked := draft.parked.pop(one.digest, None)):
            captions |= {file: parked.caption} if parked.caption else {}
            excluded += [file] if parked.is_excluded and file not in excluded else []
            draft.displaced.pop(file, None)
    draft.marks = {file: one for file, one in (draft.marks | now).items() if file in captions or file in excluded}
    draft.keep_edits(captions, excluded)


def follow_the_name(draft: Draft, tiles: list[Tile]) -> None:
    """Where the photos' own captions have the name that was given up, an edit has the new one."""
    name, captions = draft.name.strip(), draft.captions
    if not (tiles and draft.former_name and name) or name.casefold() == draft.category.strip().casefold():
        return
    for tile in tiles:
        captions.setdefault(tile.file, replace_word(tile.entry.caption, draft.former_name, name))
        if captions[tile.file] == tile.entry.caption:
            del captions[tile.file]
    draft.keep_edits(captions, draft.excluded)
    mark(draft, [tile for tile in tiles if tile.file in captions])
    draft.former_name = ""


def _mark_of(tile: Tile) -> Mark:
    look = tile.look
    sketch, caption = look.signature[::_SKETCH_STEP].hex(), digest(tile.entry.caption)[:8]
    return Mark(look.photo.digest if look.photo else "", sketch, caption, reading=2)


def _is_the_same_picture(then: Mark, now: Mark) -> bool:
    if then.digest == now.digest or not now.digest:  # one that cannot be read now may be half copied
        return True
    first, second = (np.array(list(bytes.fromhex(one.sketch))) for one in (then, now))
    return first.shape == second.shape and bool(np.abs(first - second).max() <= _LARGEST_DIFFERENCE)
