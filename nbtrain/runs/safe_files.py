"""Copy, move and delete files in a run's folder without overwriting anything that may be the user's."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbtrain.core.files import files_under, free_name, numbered, publishing, remove
from nbtrain.core.run_folder import SET_ASIDE

Say = Callable[[str], object]
"""Shows a line of text to the user."""
_BLOCK_BYTES = 2**20


def free_path(run: Path, path: Path, replacement: Path, say: Say) -> None:
    """Clear `path` for `replacement`. What is there is set aside, unless `replacement` holds all of its bytes."""
    if not os.path.lexists(path):
        return
    if is_prefix_of(path, replacement):
        remove(path)
    else:
        moved_to = set_aside(run, path)
        say(f"{path} is not as nbtrain wrote it, so it was moved to {moved_to}.")


def set_aside(run: Path, path: Path) -> Path:
    """Move a file or folder into the run's set-aside folder, and return its new path."""
    return move(path, run / SET_ASIDE / path.relative_to(run))


def move(path: Path, target: Path) -> Path:
    """Move to `target`, or to the next free numbered name if that is taken. Return the new path."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(path, free_name(target)))  # not a rename, since a link may lead to another disk


def copy_beside(file: Path, target: Path) -> Path:
    """Copy to `target`, or to the next numbered name if that holds something else. Return the copy's path."""
    path = next(name for name in numbered(target) if not os.path.lexists(name) or is_prefix_of(name, file))
    if not path.exists() or path.stat().st_size != file.stat().st_size:
        with publishing(path) as scratch:
            shutil.copyfile(file, scratch)
    return path


def copy_over(run: Path, file: Path, target: Path, say: Say) -> None:
    """Copy to exactly `target`, and set aside anything else that is there."""
    with publishing(target) as scratch:
        shutil.copyfile(file, scratch)
        free_path(run, target, scratch, say)


def is_prefix_of(path: Path, whole: Path) -> bool:
    """Return whether `path` is a copy of `whole`, complete or cut off. Folders are compared file by file."""
    if path.is_symlink() or path.is_dir() != whole.is_dir():
        return False
    return all(_starts_with(whole / file.relative_to(path), file) for file in files_under(path))


def discard(file: Path) -> None:
    """Delete a file. The caller must have proven that nbtrain wrote it."""
    # Drive counts deleted files against the quota until its trash is emptied, so they go there empty.
    with suppress(OSError):
        if not file.is_symlink() and file.stat().st_nlink == 1:
            os.truncate(file, 0)
        file.unlink()


def remove_empty_folders(folder: Path) -> None:
    """Remove the folder and its subfolders, as far as they hold no files."""
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def _starts_with(whole: Path, prefix: Path) -> bool:
    if not whole.is_file() or prefix.stat().st_size > whole.stat().st_size:
        return prefix.stat().st_size == 0
    with whole.open("rb") as whole_stream, prefix.open("rb") as prefix_stream:
        while block := prefix_stream.read(_BLOCK_BYTES):
            if whole_stream.read(len(block)) != block:
                return False
    return True
