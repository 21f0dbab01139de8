"""Write and read checkpoint folders, without torch.

A checkpoint is a folder such as checkpoints/step-100, with tensor files and a state.json that lists their checksums.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.files import digest, flush, read_json, scratch_beside, write_json
from nbtrain.core.run_folder import CHECKPOINTS
from nbtrain.migrations import run_files_format_1
from nbtrain.models.header import read_header
from nbtrain.runs import safe_files
from nbtrain.runs.checksums import Checksum, FileCheck, checksums_under
from nbtrain.runs.safe_files import Say

STATE = "state.json"
_FOLDER_NAME = re.compile(r"step-([1-9]\d*)")  # step-100
_TENSOR_FILE = re.compile(r"(weights|ema|optimizer)-\d+\.safetensors")  # weights-000.safetensors
_EMPTY_FILE = Checksum(0, None)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder whose state.json could be read. Its tensor files may still be damaged or missing."""

    folder: Path
    step: int
    segment_id: str
    """The segment that made it. Empty for a checkpoint of format 1 that no record has claimed."""
    state: dict[str, Any] = field(compare=False, repr=False)
    """The content of state.json: the trainer's counters, the files' checksums, and a copy of the record."""
    checksums: dict[str, Checksum] = field(compare=False, repr=False)
    """By the names of the tensor files."""

    @property
    def run(self) -> Path:
        """The run's folder, or the working copy, that holds it."""
        return self.folder.parents[1]

    @property
    def paths(self) -> list[Path]:
        """All of its files, state.json included."""
        return [self.folder / name for name in (*self.checksums, STATE)]

    @property
    def fingerprint(self) -> str:
        """A hash that is the same for checkpoints with the same step and tensors."""
        return digest(self.step, self.state["files"])[:16]

    @property
    def is_exact(self) -> bool:
        """Whether training resumes exactly from it. A full model's mirror holds only half-precision weights."""
        return bool(self.state["exact"])

    @property
    def calm_step(self) -> int:
        """The last step, up to this one, at which the loss had not blown up."""
        return self.state.get("calm_step", self.step)

    def files(self, stem: str) -> list[Path]:
        """Return the tensor files of one kind: "weights", "ema" or "optimizer"."""
        return [self.folder / name for name in sorted(self.checksums) if name.startswith(f"{stem}-")]

    def verified_bytes(self, file: Path) -> bytes:
        """Return the content of one of its tensor files. Raise `OSError` if that is damaged."""
        data = file.read_bytes()
        if hashlib.sha256(data).hexdigest() != self.checksums[file.name].sha256:
            raise OSError(f"{file} is damaged")
        return data

    def is_intact(self, check: FileCheck = Checksum.matches) -> bool:
        """Return whether every tensor file passes the check."""
        return all(check(expected, self.folder / name) for name, expected in self.checksums.items())

    def discard(self) -> None:
        """Delete the files that are as they were written, and the folder if nothing else is in it."""
        if self.folder.is_symlink():
            return
        for name, expected in self.checksums.items():
            file = self.folder / name
            if expected.matches(file) or _EMPTY_FILE.matches(file):  # an interrupted discard leaves it empty
                safe_files.discard(file)
        if not any((self.folder / name).exists() for name in self.checksums):
            safe_files.discard(self.folder / STATE)
            safe_files.remove_empty_folders(self.folder)


def folders(run: Path) -> dict[int, Path]:
    """Return every folder that is named like a checkpoint, by step and oldest first."""
    found = {}
    try:
        for path in (run / CHECKPOINTS).iterdir():
            match = _FOLDER_NAME.fullmatch(path.name)
            if match and path.is_dir():
                found[int(match[1])] = path
    except OSError:  # there are none yet, or the mount has dropped
        return {}
    return dict(sorted(found.items()))


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """Return the checkpoints whose state.json is valid, oldest first."""
    found = []
    for step, folder in folders(run).items():
        try:
            found.append(_read(folder, step))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
    return found


def has_only_checkpoint_files(folder: Path) -> bool:
    """Return whether every file in the folder has a name that a checkpoint uses."""
    return all(file.name == STATE or _TENSOR_FILE.fullmatch(file.name) for file in folder.iterdir())


def publish(run: Path, step: int, write: Callable[[Path], dict[str, object]], say: Say) -> Path:
    """Write a checkpoint under a temporary name, verify it, and rename it. Return its folder.

    `write` puts the tensor files into the folder that it is given, and returns the state to store beside them.
    """
    folder = run / CHECKPOINTS / f"step-{step}"
    with scratch_beside(folder) as scratch:
        scratch.mkdir()
        state = {"exact": True, **write(scratch), "step": step}
        try:
            for file in scratch.iterdir():
                read_header(file)
        except UserError as error:
            raise OSError(f"a file came back incomplete: {error}") from None
        checksums = checksums_under(scratch)
        state["files"] = {name: checksum.sha256 for name, checksum in checksums.items()}
        state["sizes"] = {name: checksum.size for name, checksum in checksums.items()}
        state["seal"] = _seal(state)
        write_json(scratch / STATE, state)
        flush(scratch)
        safe_files.free_path(run, folder, scratch, say)
        scratch.replace(folder)
    return folder


def _seal(state: dict[str, Any]) -> str:
    """Return the hash of the rest of the state, which shows whether state.json itself is damaged."""
    return digest({name: value for name, value in state.items() if name != "seal"})


def _read(folder: Path, step: int) -> Checkpoint:
    state = read_json(folder / STATE)
    hashes = state["files"]
    has_tensor_files = hashes and all(_TENSOR_FILE.fullmatch(name) for name in hashes)
    if not has_tensor_files or "exact" not in state or state["step"] != step:
        raise ValueError(f"{folder / STATE} does not describe this checkpoint")
    if run_files_format_1.is_format_1_checkpoint(state):
        sizes = {name: run_files_format_1.size_if_complete(folder / name) for name in hashes}
    elif state["seal"] == _seal(state):
        sizes = state["sizes"]
    else:
        raise ValueError(f"{folder / STATE} is damaged")
    checksums = {name: Checksum(sizes[name], str(hashes[name])) for name in hashes}
    return Checkpoint(folder, step, state.get("leg", ""), state, checksums)
