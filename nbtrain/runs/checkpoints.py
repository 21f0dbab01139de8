"""Checkpoint folders: written aside, verified, published, and only then pruned. Imports no torch."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.files import file_digest, publishing, read_json, remove, write_json
from nbtrain.core.job import Job
from nbtrain.models.header import read_header

STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        return dict(read_json(self.folder / STATE))

    @property
    def is_exact(self) -> bool:
        """False for the half-precision weights, without optimizer state, that stand in for a mirrored full model."""
        return bool(self.state["exact"])

    def files(self, stem: str) -> list[Path]:
        return [self.folder / name for name in sorted(self.state["files"]) if name.startswith(f"{stem}-")]

    def verified_bytes(self, file: Path) -> bytes:
        data = file.read_bytes()
        if hashlib.sha256(data).hexdigest() != self.state["files"][file.name]:
            raise OSError(f"{file} is damaged")
        return data

    def is_intact(self) -> bool:
        try:
            sums = self.state["files"]
            return self.state["step"] == self.step and all(
                file_digest(self.folder / name) == sums[name] for name in sums
            )
        except (OSError, ValueError, KeyError, TypeError):
            return False


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """Oldest first. A mount that has dropped has none."""
    try:
        folders = [path for path in (run / "checkpoints").iterdir() if path.is_dir()]
    except OSError:
        return []
    found = [
        Checkpoint(path, int(match[1])) for path in folders if (match := re.fullmatch(r"step-([1-9]\d*)", path.name))
    ]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def newest_intact(runs: Iterable[Path], say: Callable[[str], object] = lambda text: None) -> Checkpoint | None:
    """Of checkpoints with the same step, the one in the first of `runs` is tried first."""
    for checkpoint in sorted((found for run in runs for found in list_checkpoints(run)), key=lambda c: -c.step):
        if checkpoint.is_intact():
            return checkpoint
        say(f"The checkpoint {checkpoint.folder} is damaged; going back to the one before it.")
    return None


def publish(run: Path, step: int, write: Callable[[Path], dict[str, object]]) -> Checkpoint:
    """`write` puts tensor files into the folder that it is given, and returns the state to keep beside them."""
    folder = run / "checkpoints" / f"step-{step}"
    with publishing(folder) as aside:
        aside.mkdir()
        state = write(aside)
        files = sorted(aside.iterdir())
        try:
            for file in files:
                read_header(file)
        except UserError as error:
            raise OSError(f"a file came back incomplete: {error}") from None
        write_json(
            aside / STATE,
            {"exact": True, **state, "step": step, "files": {file.name: file_digest(file) for file in files}},
        )
    return Checkpoint(folder, step)


def prune(run: Path, job: Job, newest: int) -> None:
    """Keep the two latest up to `newest`, and a LoRA's scheduled ones, which are small and worth comparing."""
    every = job.checkpoint_every if job.training_method.has_small_state else 0
    for checkpoint in [found for found in list_checkpoints(run) if found.step <= newest][:-2]:
        if not every or checkpoint.step % every:
            discard(checkpoint.folder)


def discard(folder: Path) -> None:
    """Remove a checkpoint's own files, and the folder if nothing else is in it."""
    own = [
        file
        for file in folder.iterdir()
        if re.fullmatch(r"state\.json|(weights|ema|optimizer)-\d+\.safetensors", file.name)
    ]
    for file in own:
        # Drive counts deleted files against the quota until its trash is emptied, so they go there empty.
        with suppress(OSError):
            if file.stat().st_nlink == 1:
                os.truncate(file, 0)
        remove(file)
    with suppress(OSError):
        folder.rmdir()
