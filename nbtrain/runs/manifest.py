"""The manifest lists each file that nbtrain made in a run, with its checksum. Checkpoints list their own files.

Each entry is a small JSON file that is named after its content and never changes. So entries from two machines never
clash, and they may arrive in any order.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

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
from nbtrain.runs import safe_files
from nbtrain.runs.checksums import Checksum, FileCheck, checksums_under
from nbtrain.runs.safe_files import Say
from nbtrain.settings.methods import Layout

Kind = Layout | Literal["scores", "photos", "class images"]


class Entry(BaseModel):
    """A manifest entry: files that were made together, such as one export."""

    model_config = ConfigDict(populate_by_name=True)

    run: Path = Field(exclude=True)
    """The run's folder, or the working copy, that holds the files."""
    kind: Kind
    name: str
    """The main file or folder."""
    files: dict[str, Checksum] = {}
    """By their paths in the run."""
    segment_id: str = Field(default="", validation_alias="leg", serialization_alias="leg")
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
        """The path of the main file or folder."""
        return self.run / self.name

    @property
    def paths(self) -> list[Path]:
        """The paths of all its files."""
        return [self.run / name for name in self.files]

    @property
    def manifest_file(self) -> Path:
        """Where the entry itself is stored."""
        return self.run / MANIFEST / f"{digest(self.to_json())}.json"

    @property
    def is_export(self) -> bool:
        """Whether its files are weights."""
        return self.kind in get_args(Layout)

    @property
    def top_level_names(self) -> list[str]:
        """Its files and folders that lie directly in the run: `name`, and a DoRA's second file."""
        return sorted({PurePosixPath(name).parts[0] for name in self.files})

    def to_json(self) -> dict[str, Any]:
        """Return the entry as it is stored."""
        return self.model_dump(mode="json", by_alias=True)

    def is_intact(self, check: FileCheck = Checksum.matches) -> bool:
        """Return whether it has files, and all of them pass the check."""
        return bool(self.files) and all(check(expected, self.run / name) for name, expected in self.files.items())

    def save(self) -> None:
        """Add the entry to the manifest, unless it is there."""
        if self._is_saved():
            return
        with scratch_beside(self.manifest_file) as scratch:
            write_json(scratch, self.to_json())
            safe_files.free_path(self.run, self.manifest_file, scratch, lambda text: None)
            scratch.replace(self.manifest_file)

    def unlist(self) -> None:
        """Remove the entry from the manifest, and leave its files alone."""
        if self._is_saved():
            with suppress(OSError):
                self.manifest_file.unlink()

    def discard(self) -> None:
        """Delete those of its files that are as they were written, and then the entry."""
        for name, expected in self.files.items():
            if expected.sha256 and expected.matches(self.run / name):
                safe_files.discard(self.run / name)
        safe_files.remove_empty_folders(self.path)
        self.unlist()

    def renamed(self, name: str) -> Self:
        """Return the entry with another main name, and its files' names changed to match. No file is moved."""
        old_stem = Path(self.name).stem
        new_stem = Path(name).stem
        files = {new_stem + file.removeprefix(old_stem): expected for file, expected in self.files.items()}
        return self.model_copy(update={"name": name, "files": files})

    def with_hashes(self) -> Self:
        """Return the entry with the hashes of its files, where it knew only their sizes. A damaged one gets none."""
        if not self.is_intact():
            return self
        return self.model_copy(update={"files": {name: Checksum.of(self.run / name) for name in self.files}})

    def _is_saved(self) -> bool:
        try:
            return bool(read_json(self.manifest_file) == self.to_json())
        except (OSError, ValueError, RecursionError):
            return False


def read(run: Path) -> list[Entry]:
    """Return the run's valid entries, whether or not their files are intact."""
    by_digest: dict[str, Any] = {}
    # run.json holds a second copy of the exports' entries, in case their own files are lost.
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        by_digest = {digest(stored): stored for stored in read_json(run / RECORD)["manifest"]}
    with suppress(OSError):
        for file in sorted((run / MANIFEST).glob("*.json")):
            if file.stem in by_digest:
                continue
            with suppress(OSError, ValueError, RecursionError):
                stored = read_json(file)
                if digest(stored) == file.stem:
                    by_digest[file.stem] = stored
    entries = []
    for stored in by_digest.values():
        with suppress(ValueError, TypeError):
            entries.append(Entry(**stored, run=run))
    return entries


def publish(wanted: Entry, write: Callable[[Path], object], say: Say) -> Entry:
    """Write an entry's files and list them in the manifest. Return the entry with its checksums and its final name.

    `write` is given a temporary path for the main file or folder. If a file of the user's has the wanted name, the
    entry takes the next numbered one.
    """
    run = wanted.run
    sweep_abandoned(wanted.path.parent)
    with scratch_beside(wanted.path) as scratch:
        scratch.mkdir()
        write(scratch / wanted.name)
        flush(scratch)
        written = wanted.model_copy(update={"files": checksums_under(scratch)})
        listed = read(run)
        listed_names = {name for entry in listed for name in entry.top_level_names}

        for candidate in numbered(wanted.path):
            entry = written.renamed(candidate.name)
            names = zip(written.top_level_names, entry.top_level_names, strict=True)
            moves = [(scratch / old_name, run / new_name) for old_name, new_name in names]
            if all(_may_replace(target, source, listed_names) for source, target in moves):
                break

        # The entry goes first, so that no file of nbtrain's is ever without one.
        entry.save()
        for earlier in listed:
            if earlier.kind == "scores" and earlier.name == entry.name and earlier != entry:
                earlier.discard()
        for source, target in moves:
            safe_files.free_path(run, target, source, say)
            source.replace(target)
    return entry


def copy_entry(entry: Entry, run: Path, say: Say) -> Entry:
    """Copy an entry's files into another copy of the run, unless they are there. Return the entry in that copy."""
    for existing in read(run):
        has_same_content = list(existing.files.values()) == list(entry.files.values())
        if has_same_content and existing.segment_id == entry.segment_id and existing.is_intact():
            return existing

    def copy_files(main_path: Path) -> None:
        for name, expected in entry.files.items():
            target = main_path.parent / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(entry.run / name, target)
            if not expected.matches(target):
                raise OSError(f"{name} came back changed")

    return publish(entry.model_copy(update={"run": run}), copy_files, say)


def _may_replace(target: Path, source: Path, listed_names: set[str]) -> bool:
    """Return whether `target` is free or nbtrain's own, so that `source` may take its name."""
    if target.name in listed_names or not os.path.lexists(target):
        return True
    # It may be the same export, whose entry was lost. An empty file or folder could as well be the user's.
    return safe_files.is_prefix_of(target, source) and any(file.stat().st_size for file in files_under(target))
