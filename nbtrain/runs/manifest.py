"""The manifest: each file that nbtrain made in a run, with its size and hash. Checkpoints list their own.

An entry is a small file that is named after its content and never changes. So entries from two machines never clash,
and they may arrive in any order.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, Field, model_validator

from nbtrain.core.files import (
    digest,
    files_under,
    flush,
    numbered,
    read_json,
    scratch_beside,
    sweep_abandoned,
    write_json,
)
from nbtrain.core.run_folder import MANIFEST, RECORD
from nbtrain.runs import placing
from nbtrain.runs.placing import Say
from nbtrain.runs.sums import Check, Sum, sums_under
from nbtrain.settings.methods import Layout

Kind = Layout | Literal["scores", "photos", "class images"]


class Entry(BaseModel):
    """Files that were made together, such as one export."""

    run: Path = Field(exclude=True)
    kind: Kind
    name: str
    """The main file or folder."""
    files: dict[str, Sum] = {}
    """By their paths in the run."""
    leg: str = ""
    step: int = 0

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        for name in (self.name, *self.files):
            # Both kinds of slash and a drive's colon, since a run may come from another system.
            parts = name.replace("\\", "/").split("/")
            if {"", ".", ".."} & set(parts) or ":" in parts[0] or "\0" in name:
                raise ValueError(f"{name} is outside the run")
        return self

    @property
    def path(self) -> Path:
        return self.run / self.name

    @property
    def paths(self) -> list[Path]:
        return [self.run / name for name in self.files]

    @property
    def file(self) -> Path:
        """Where the entry itself is stored."""
        return self.run / MANIFEST / f"{digest(self.model_dump(mode='json'))}.json"

    @property
    def is_export(self) -> bool:
        return self.kind in get_args(Layout)

    @property
    def tops(self) -> list[str]:
        """Its files and folders that lie directly in the run: `name`, and a DoRA's twin."""
        return sorted({PurePosixPath(name).parts[0] for name in self.files})

    def is_intact(self, check: Check = Sum.is_met_by) -> bool:
        return bool(self.files) and all(check(expected, self.run / name) for name, expected in self.files.items())

    def save(self) -> None:
        stored = self.model_dump(mode="json")
        with suppress(OSError, ValueError, RecursionError):
            if read_json(self.file) == stored:
                return
        with scratch_beside(self.file) as aside:
            write_json(aside, stored)
            placing.make_room(self.run, self.file, aside, lambda text: None)
            aside.replace(self.file)

    def forget(self) -> None:
        with suppress(OSError, ValueError, RecursionError):
            if read_json(self.file) == self.model_dump(mode="json"):
                self.file.unlink()

    def discard(self) -> None:
        for name, expected in self.files.items():
            if expected.sha256 and expected.is_met_by(self.run / name):
                placing.discard(self.run / name)
        placing.remove_empty_folders(self.path)
        self.forget()

    def renamed(self, name: str) -> Self:
        old, new = Path(self.name).stem, Path(name).stem
        files = {new + file.removeprefix(old): expected for file, expected in self.files.items()}
        return self.model_copy(update={"name": name, "files": files})


def read(run: Path) -> list[Entry]:
    """The entries that are whole. run.json holds a second copy of the exports'."""
    stored: dict[str, Any] = {}
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        stored |= {digest(entry): entry for entry in read_json(run / RECORD)["manifest"]}
    with suppress(OSError):
        for file in sorted((run / MANIFEST).glob("*.json")):
            with suppress(OSError, ValueError, RecursionError):
                if file.stem not in stored and digest(entry := read_json(file)) == file.stem:
                    stored[file.stem] = entry
    entries = []
    for entry in stored.values():
        with suppress(ValueError, TypeError):
            entries.append(Entry(**entry, run=run))
    return entries


def publish(wanted: Entry, write: Callable[[Path], object], say: Say) -> Entry:
    """Make an entry's files: `write` is given the main one's place. A name that is the user's is passed over."""
    run = wanted.run
    sweep_abandoned(wanted.path.parent)
    with scratch_beside(wanted.path) as scratch:
        scratch.mkdir()
        write(scratch / wanted.name)
        flush(scratch)
        made, known = wanted.model_copy(update={"files": sums_under(scratch)}), read(run)
        ours = {top for entry in known for top in entry.tops}
        for name in numbered(wanted.path):
            entry = made.renamed(name.name)
            moves = {run / top: scratch / source for top, source in zip(entry.tops, made.tops, strict=True)}
            if all(
                path.name in ours or not os.path.lexists(path) or _is_a_copy(path, source)
                for path, source in moves.items()
            ):
                break
        # The entry goes first, so that no file of ours is ever without one.
        entry.save()
        for earlier in known:
            if earlier.kind == "scores" and earlier.name == entry.name and earlier != entry:
                earlier.discard()
        for path, source in moves.items():
            placing.make_room(run, path, source, say)
            source.replace(path)
    return entry


def carry(entry: Entry, run: Path, say: Say) -> Entry:
    """Copy an entry's files into another copy of the run, unless they are there."""
    for there in read(run):
        if list(there.files.values()) == list(entry.files.values()) and there.leg == entry.leg and there.is_intact():
            return there

    def copy(path: Path) -> None:
        for name, expected in entry.files.items():
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(entry.run / name, path.parent / name)
            if not expected.is_met_by(path.parent / name):
                raise OSError(f"{name} came back changed")

    return publish(entry.model_copy(update={"run": run}), copy, say)


def _is_a_copy(path: Path, made: Path) -> bool:
    """Of what was just made, whose entry has been lost. An empty file or folder may as well be the user's."""
    return placing.is_part_of(path, made) and any(file.stat().st_size for file in files_under(path))
