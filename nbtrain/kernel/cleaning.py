"""Show what runs and caches take on the disk, and free what can be made again."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.cache_lock import is_cache_in_use
from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, files_under, remove
from nbtrain.core.run_folder import CHECKPOINTS
from nbtrain.core.text import as_html, html_table, text_table
from nbtrain.kernel.run import Run
from nbtrain.runs import safe_files
from nbtrain.runs.history import History
from nbtrain.runs.lock import locked
from nbtrain.runs.manifest import Entry
from nbtrain.scoring.scores import stored_scores

_HASH = "[0-9a-f]" * 32
# Each cache's folder, what it holds, and the names of the files that are made again when they are needed.
_CACHES = (
    ("text", "encoded captions", f"{_HASH}/??/{_HASH}.safetensors"),
    ("latents", "encoded photos", f"{_HASH}/??/{_HASH}.safetensors"),
    ("class-images", "class images", f"{_HASH}/{'[0-9]' * 5}.png"),
    ("audit", "the audit's measures", f"{_HASH}.npz"),
    ("downloads", "downloaded models", None),  # their links may no longer work
    ("datasets", "data sets", None),
    ("runs", "working copies of runs", None),  # they may have steps that never reached the output folder
)


@dataclass(frozen=True)
class Use:
    """What one part of a run or of the cache took before any cleaning."""

    folder: str
    what: str
    size_bytes: int
    spare_bytes: int = 0
    """How much of it can be made again."""


@dataclass(frozen=True, repr=False)
class DiskUse:
    """What `nbtrain.clean` returns. It shows itself as a table."""

    rows: list[Use]
    is_dry_run: bool
    note: str = ""

    @property
    def spare_bytes(self) -> int:
        """How much can be made again."""
        return sum(row.spare_bytes for row in self.rows)

    @property
    def freed_bytes(self) -> int:
        """How much was deleted."""
        return 0 if self.is_dry_run else self.spare_bytes

    def to_json(self) -> dict[str, Any]:
        """Return what `nbtrain clean --json` prints."""
        rows = [asdict(row) for row in self.rows]
        return {"freed_bytes": self.freed_bytes, "spare_bytes": self.spare_bytes, "rows": rows}

    def __repr__(self) -> str:
        return f"{text_table(self._table())}\n{self._summary()}"

    def _repr_html_(self) -> str:
        return f"{html_table(self._table())}<p>{as_html(self._summary())}</p>"

    def _table(self) -> list[list[str]]:
        table = [["where", "what", "MB", "can be freed" if self.is_dry_run else "freed"]]
        for row in self.rows:
            where = "the cache" if Path(row.folder).parent == cache_folder() else Path(row.folder).name
            table.append([where, row.what, _in_megabytes(row.size_bytes), _in_megabytes(row.spare_bytes)])
        return table

    def _summary(self) -> str:
        outcome = f"{_in_megabytes(self.spare_bytes)} MB were freed."
        if self.is_dry_run:
            outcome = f"{_in_megabytes(self.spare_bytes)} MB can be freed. Nothing has been deleted."
        return f"{outcome} The cache is in {cache_folder()}. {self.note}".strip()


def clean(runs: Sequence[Run], dry_run: bool) -> DiskUse:
    """Free what can be made again in these runs and in the cache, unless this is a dry run."""
    rows = []
    for run in runs:
        with locked(run.path, lambda text: None):
            rows += _clean_run(run, dry_run)
    note = ""
    is_in_use = is_cache_in_use()
    if is_in_use:
        note = "A job is using it, so it stays as it is."
    for name, what, pattern in _CACHES:
        folder = cache_folder() / name
        spare = []
        if pattern and not is_in_use:
            spare = [file for file in folder.glob(pattern) if _is_as_written(file)]
        rows.append(Use(str(folder), what, _size(files_under(folder)), _size(spare)))
        if spare and not dry_run:
            _delete(spare)
    return DiskUse([row for row in rows if row.size_bytes], dry_run, note)


def _clean_run(run: Run, dry_run: bool) -> list[Use]:
    history = run._history(thorough=True)
    exports = [entry for entry in history.copies[0].entries if entry.is_export]
    spare = _spare_exports(run, history, exports)
    checkpoints = _size(files_under(run.path / CHECKPOINTS))
    exported = _size({file for entry in exports for file in entry.paths})
    rest = _size(files_under(run.path)) - checkpoints - exported
    rows = [
        Use(str(run.path), "checkpoints", checkpoints),
        Use(str(run.path), "exported weights", exported, _size({file for entry in spare for file in entry.paths})),
        Use(str(run.path), "pictures and other files", rest),
    ]
    if not dry_run:
        for entry in spare:
            entry.discard()
    return rows


def _spare_exports(run: Run, history: History, exports: list[Entry]) -> list[Entry]:
    """Return the exports that a checkpoint in the run's own folder can make again, but not the last or the best."""
    results = {history.step}
    scores = stored_scores(history)
    if scores and scores.best:
        results.add(scores.best.step)
    checkpoints = {checkpoint.step: checkpoint for checkpoint in history.checkpoints_in(run.path)}
    spare = []
    for entry in exports:
        if entry.step in results or not history.includes(entry) or entry.step not in checkpoints:
            continue
        is_as_written = all(checksum.sha256 for checksum in entry.files.values()) and entry.is_intact()
        checkpoint = checkpoints[entry.step]
        if is_as_written and checkpoint.is_exact and checkpoint.is_intact():
            spare.append(entry)
    if spare and not _has_its_base(run):
        return []
    return spare


def _has_its_base(run: Run) -> bool:
    """Return whether the base model, which an export needs, is still there. One on the Hub is taken to be."""
    if not os.path.isabs(run.job.model):
        return True
    try:
        run._sampler.require_own_base()
    except UserError:
        return False
    return True


def _is_as_written(file: Path) -> bool:
    """Return whether a file in the cache is nbtrain's own. A class image may have been replaced by the user's."""
    if file.is_symlink():
        return False
    return file.suffix != ".png" or pictures.is_own(file)


def _delete(files: list[Path]) -> None:
    for file in files:
        remove(file)
    for folder in {file.parent for file in files}:
        safe_files.remove_empty_folders(folder)


def _size(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):
            total += file.stat().st_size
    return total


def _in_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f}"
