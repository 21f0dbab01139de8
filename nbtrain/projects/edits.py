"""Keep a project's caption edits and removals true to its photos and its name, when those change."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from nbtrain.core.files import digest
from nbtrain.data.scan import ScannedPhoto
from nbtrain.projects.draft import Draft, Mark, Parked
from nbtrain.projects.renaming import Renaming

_LARGEST_DIFFERENCE = 10
_SKETCH_STEP = 29  # of a signature's 432 bytes: 15, from all over it and of all three colours


def mark(draft: Draft, photos: Iterable[ScannedPhoto]) -> None:
    """Note what these photos are now, so that a later change to their files can be noticed."""
    draft.marks |= {photo.name: _mark_of(photo) for photo in photos if not photo.picture.is_pending}


def follow_the_pictures(draft: Draft, photos: list[ScannedPhoto]) -> None:
    """Keep each edited caption and each removal with its picture, when files are renamed or replaced."""
    captions = draft.captions
    excluded = draft.excluded
    now = {photo.name: _mark_of(photo) for photo in photos}
    digests = {one.digest for one in now.values()}
    for file, then in list(draft.marks.items()):
        if file in now and _is_the_same_picture(then, now[file]):
            is_rewritten = then.caption not in ("", now[file].caption)
            if is_rewritten and file in captions:  # its caption file is the later word
                draft.displaced[file] = captions.pop(file)
        elif file in captions or file in excluded:
            draft.parked[then.digest] = Parked(captions.get(file, ""), file in excluded)
            if file in now and file in captions and then.digest not in digests:
                draft.displaced[file] = captions[file]
            if file in now and file in excluded and then.digest not in digests:
                draft.readmitted = [*draft.readmitted, file]
            captions.pop(file, None)
            excluded = [name for name in excluded if name != file]
    for file, one in now.items():
        if not one.digest or one.digest not in draft.parked:
            continue
        parked = draft.parked.pop(one.digest)
        if parked.caption:
            captions[file] = parked.caption
        if parked.is_excluded and file not in excluded:
            excluded.append(file)
        draft.displaced.pop(file, None)
    draft.readmitted = [file for file in draft.readmitted if file in now and file not in excluded]
    draft.marks = {file: one for file, one in (draft.marks | now).items() if file in captions or file in excluded}
    draft.keep_edits(captions, excluded)


def follow_the_name(draft: Draft, photos: list[ScannedPhoto]) -> None:
    """Put the subject's new name into the captions that have its former one, as edits."""
    name = draft.name.strip()
    captions = draft.captions
    if not (draft.former_name and name) or name.casefold() == draft.category.strip().casefold():
        return
    renaming = Renaming(draft.former_name, name, draft.answers()["category"], str(draft.merged().get("prompt") or ""))
    for photo in photos:
        if photo.name not in captions:
            captions[photo.name] = renaming.in_caption(photo.entry.caption)
        if captions[photo.name] == photo.entry.caption:
            del captions[photo.name]
    draft.keep_edits(captions, draft.excluded)
    mark(draft, [photo for photo in photos if photo.name in captions])
    draft.former_name = ""


def _mark_of(photo: ScannedPhoto) -> Mark:
    picture = photo.picture
    sketch = picture.signature[::_SKETCH_STEP].hex()
    return Mark(picture.photo.digest if picture.photo else "", sketch, digest(photo.entry.caption)[:8])


def _is_the_same_picture(then: Mark, now: Mark) -> bool:
    if then.digest == now.digest or not now.digest:  # one that cannot be read now may be half copied
        return True
    first = np.array(list(bytes.fromhex(then.sketch)))
    second = np.array(list(bytes.fromhex(now.sketch)))
    return first.shape == second.shape and bool(np.abs(first - second).max() <= _LARGEST_DIFFERENCE)
