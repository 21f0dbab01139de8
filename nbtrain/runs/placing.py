"""Put a file into a run's folder without losing a byte of what is there."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbtrain.core.files import files_under, free_name, numbered, publishing, remove
from nbtrain.core.run_folder import SET_ASIDE

Say = Callable[[str], object]
_BLOCK = 2**20


def make_room(run: Path, path: Path, newcomer: Path, say: Say) -> None:
    """Free a name that `newcomer` has to take. What has it is set aside, unless `newcomer` holds all of its bytes."""
    if not os.path.lexists(path):
        return
    if is_part_of(path, newcomer):
        remove(path)
    else:
        say(f"{path} is not as nbtrain wrote it, so it was moved to {set_aside(run, path)}.")


def set_aside(run: Path, path: Path) -> Path:
    return move(path, run / SET_ASIDE / path.relative_to(run))


def move(path: Path, wanted: Path) -> Path:
    wanted.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(path, free_name(wanted)))  # a link may lead to another disk


def copy_beside(file: Path, wanted: Path) -> Path:
    """Copy to `wanted`, or to the next free name if that holds something else."""
    path = next(name for name in numbered(wanted) if not os.path.lexists(name) or is_part_of(name, file))
    if not path.exists() or path.stat().st_size != file.stat().st_size:
        with publishing(path) as aside:
            shutil.copyfile(file, aside)
    return path


def copy_over(run: Path, file: Path, path: Path, say: Say) -> None:
    """Copy to a name that the file has to take."""
    with publishing(path) as aside:
        shutil.copyfile(file, aside)
        make_room(run, path, aside, say)


def is_part_of(path: Path, whole: Path) -> bool:
    """Whether each file of `path` equals its namesake in `whole`, or is the start of it, as a copy that was cut off."""
    if path.is_symlink() or path.is_dir() != whole.is_dir():
        return False
    return all(_begins(whole / file.relative_to(path), file) for file in files_under(path))


def discard(file: Path) -> None:
    """Delete a file that is proven to be ours."""
    # Drive counts deleted files against the quota until its trash is emptied, so they go there empty.
    with suppress(OSError):
        if not file.is_symlink() and file.stat().st_nlink == 1:
            os.truncate(file, 0)
        file.unlink()


def remove_empty_folders(folder: Path) -> None:
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def _begins(whole: Path, part: Path) -> bool:
    if not whole.is_file() or part.stat().st_size > whole.stat().st_size:
        return not part.stat().st_size
    with whole.open("rb") as first, part.open("rb") as second:
        return all(first.read(len(block)) == block for block in iter(lambda: second.read(_BLOCK), b""))
