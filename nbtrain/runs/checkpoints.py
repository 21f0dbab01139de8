"""Checkpoint folders: written aside, verified, published, and only then pruned. Imports no torch."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.files import digest, flush, read_json, scratch_beside, write_json
from nbtrain.core.run_folder import CHECKPOINTS
from nbtrain.models.header import read_header
from nbtrain.runs import placing
from nbtrain.runs.placing import Say
from nbtrain.runs.sums import Check, Glance, Sum, sums_under, whole_size
from nbtrain.settings.job import Job

STATE = "state.json"
_TENSOR_FILE = re.compile(r"(weights|ema|optimizer)-\d+\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    leg: str
    """Empty for one of format 1 that no record has adopted."""
    state: dict[str, Any] = field(compare=False, repr=False)
    """The trainer's numbers, the files' sums, and a copy of the record."""
    sums: dict[str, Sum] = field(compare=False, repr=False)

    @property
    def run(self) -> Path:
        return self.folder.parents[1]

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in (*self.sums, STATE)]

    @property
    def mark(self) -> str:
        """The same for checkpoints with the same tensors."""
        return digest(self.step, self.state["files"])[:16]

    @property
    def is_exact(self) -> bool:
        """False for the half-precision weights, without optimizer state, that stand in for a mirrored full model."""
        return bool(self.state["exact"])

    def files(self, stem: str) -> list[Path]:
        return [self.folder / name for name in sorted(self.sums) if name.startswith(f"{stem}-")]

    def verified_bytes(self, file: Path) -> bytes:
        data = file.read_bytes()
        if hashlib.sha256(data).hexdigest() != self.sums[file.name].sha256:
            raise OSError(f"{file} is damaged")
        return data

    def is_intact(self, check: Check = Sum.is_met_by) -> bool:
        return all(check(expected, self.folder / name) for name, expected in self.sums.items())

    def discard(self) -> None:
        """Remove the files that are as they were written, and the folder if nothing else is in it."""
        if self.folder.is_symlink():
            return
        for name, expected in self.sums.items():
            if expected.is_met_by(self.folder / name) or Sum(0, None).is_met_by(self.folder / name):
                placing.discard(self.folder / name)
        if not any((self.folder / name).exists() for name in self.sums):
            placing.discard(self.folder / STATE)
            placing.remove_empty_folders(self.folder)


def folders(run: Path) -> dict[int, Path]:
    """Whatever has a checkpoint's name, by step. A mount that has dropped has none."""
    try:
        named = [(re.fullmatch(r"step-([1-9]\d*)", path.name), path) for path in (run / CHECKPOINTS).iterdir()]
        return dict(sorted((int(match[1]), path) for match, path in named if match and path.is_dir()))
    except OSError:
        return {}


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """Those whose state can be read, oldest first."""
    return [checkpoint for step, folder in folders(run).items() if (checkpoint := _read(folder, step))]


def has_only_our_names(folder: Path) -> bool:
    return all(file.name == STATE or _TENSOR_FILE.fullmatch(file.name) for file in folder.iterdir())


def publish(run: Path, step: int, write: Callable[[Path], dict[str, object]], say: Say) -> Path:
    """`write` puts tensor files into the folder that it is given, and returns the state to keep beside them."""
    folder = run / CHECKPOINTS / f"step-{step}"
    with scratch_beside(folder) as aside:
        aside.mkdir()
        state = {"exact": True, **write(aside), "step": step}
        try:
            for file in aside.iterdir():
                read_header(file)
        except UserError as error:
            raise OSError(f"a file came back incomplete: {error}") from None
        sums = sums_under(aside)
        state["files"] = {name: one.sha256 for name, one in sums.items()}
        state["sizes"] = {name: one.size for name, one in sums.items()}
        write_json(aside / STATE, _sealed(state))
        flush(aside)
        placing.make_room(run, folder, aside, say)
        aside.replace(folder)
    return folder


def prune(line: list[Checkpoint], job: Job) -> None:
    """Of one folder's checkpoints in one history, keep the two latest, and those that the job keeps for comparing.

    While the loss is wild, the last one from before that stays too: it is where the run will have to go back to.
    """
    every, glance = job.kept_every, Glance()
    calm = line[-1].state.get("calm_step", line[-1].step) if line else 0
    last_calm, kept = max((checkpoint.step for checkpoint in line if checkpoint.step <= calm), default=0), 0
    for checkpoint in reversed(line):
        if kept < 2:
            kept += checkpoint.is_intact(glance)
        elif checkpoint.step != last_calm and (not every or checkpoint.step % every):
            checkpoint.discard()


def _sealed(state: dict[str, Any]) -> dict[str, Any]:
    content = {name: value for name, value in state.items() if name != "seal"}
    return content | {"seal": digest(content)}


def _read(folder: Path, step: int) -> Checkpoint | None:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        state = read_json(folder / STATE)
        is_first_format = not {"seal", "leg"} & state.keys()
        hashes = state["files"]
        is_whole = "exact" in state and (is_first_format or state["seal"] == _sealed(state)["seal"])
        if is_whole and state["step"] == step and hashes and all(map(_TENSOR_FILE.fullmatch, hashes)):
            sizes = {name: whole_size(folder / name) for name in hashes} if is_first_format else state["sizes"]
            sums = {name: Sum(sizes[name], str(hashes[name])) for name in hashes}
            return Checkpoint(folder, step, state.get("leg", ""), state, sums)
    return None
