"""Recognize the files of a run of format 1, which had no manifest and knew its files only by their names.

Nothing is written here, and no large file is hashed.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from nbtrain.core.errors import UserError
from nbtrain.core.files import file_digest, read_json
from nbtrain.core.run_folder import KEPT_PHOTOS, SCORES
from nbtrain.models.header import read_header
from nbtrain.settings.job import Job
from nbtrain.settings.methods import Layout

_DAMAGED = -1
"""A size that no file has, so that the file never passes as intact."""
_PARTS_WITH_WEIGHTS = {"unet", "vae", "text_encoder", "text_encoder_2"}
_COMPARED_BYTES = 12


class Checkpoint(Protocol):
    """What this module needs of `nbtrain.runs.checkpoints.Checkpoint`."""

    def files(self, stem: str) -> list[Path]:
        """Return the tensor files of one kind, such as "weights"."""

    def is_intact(self) -> bool:
        """Return whether every tensor file has its recorded hash."""


def is_format_1_checkpoint(state: dict[str, Any]) -> bool:
    """Return whether a checkpoint's state.json is of format 1, which has no seal, no segment and no sizes."""
    return "seal" not in state and "leg" not in state


def size_if_complete(file: Path) -> int:
    """Return the file's size, or -1 if it is missing, empty or cut off."""
    try:
        if file.suffix == ".safetensors":
            read_header(file)
        return file.stat().st_size or _DAMAGED
    except (OSError, UserError):
        return _DAMAGED


def manifest_entries(
    run: Path,
    job: Job,
    exports: dict[int, str],
    checkpoints: Mapping[int, Checkpoint],
    export_name: Callable[[int, Layout], str],
    already_listed: set[str],
) -> list[dict[str, Any]]:
    """Return a manifest entry, in its stored form, for each export and for the scores.

    `exports` is the record's list of them, and `checkpoints` has those of format 1, both by step.
    """
    usual_layout = job.training_method.usual_layout
    recorded = [(step, usual_layout, name) for step, name in exports.items()]

    # `Run.export` recorded nothing, so its files are looked for under the names that it would have given them.
    unrecorded = []
    for step in sorted({*checkpoints, *exports}):
        for layout in job.training_method.layouts:
            if layout == usual_layout and step in exports:
                continue
            # A checkpoint can vouch for a LoRA. Any other layout is made again from it.
            if layout == "lora" or step not in checkpoints:
                unrecorded.append((step, layout, export_name(step, layout)))

    entries: list[dict[str, Any]] = []
    for step, layout, name in recorded + unrecorded:
        if name in already_listed:
            continue
        path = run / name
        if _is_complete(path, layout, step, checkpoints.get(step)):
            sizes = {file: size_if_complete(file) for file in _files_of(path, layout, job)}
        elif (step, layout, name) in recorded:
            sizes = {path: _DAMAGED}
        else:
            continue
        files = {file.relative_to(run).as_posix(): {"size": size, "sha256": None} for file, size in sizes.items()}
        entries.append({"kind": layout, "name": name, "files": files, "step": step})

    if SCORES not in already_listed:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            step = read_json(run / SCORES)["rows"][-1]["step"]
            checksum = {"size": (run / SCORES).stat().st_size, "sha256": file_digest(run / SCORES)}
            if isinstance(step, int):
                entries.append({"kind": "scores", "name": SCORES, "files": {SCORES: checksum}, "step": step})
    return entries


def kept_photos(run: Path, places: dict[int, Path], index: int) -> Path | None:
    """Return the run's copy of the job's picture folder number `index`, if it has one.

    Format 1 numbered its copies as in `places`, and left a nested folder inside the copy of the outer one.
    """
    if index not in places:
        return None
    outermost_first = sorted(places.items(), key=lambda item: len(item[1].parts))
    for number, outer in outermost_first:
        if places[index].is_relative_to(outer):
            copy = run / KEPT_PHOTOS / str(number) / outer.name / places[index].relative_to(outer)
            if os.path.exists(copy):
                return copy
    return None


def _files_of(export: Path, layout: Layout, job: Job) -> list[Path]:
    if layout == "folder":
        return sorted([export / "model_index.json", *export.glob("[!.]*/[!.]*")])
    if layout == "lora" and job.dora:
        return sorted([export, export.with_suffix(".diffusers.safetensors")])
    return [export]


def _is_complete(export: Path, layout: Layout, step: int, checkpoint: Checkpoint | None) -> bool:
    if layout == "lora":
        return _is_lora_of_step(export, step, checkpoint)
    if layout == "folder":
        return _is_model_folder(export)
    return size_if_complete(export) > 0


def _is_model_folder(folder: Path) -> bool:
    try:
        parts = _PARTS_WITH_WEIGHTS & read_json(folder / "model_index.json").keys()
        return bool(parts) and all(any((folder / part).glob("*.safetensors")) for part in parts)
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _is_lora_of_step(file: Path, step: int, checkpoint: Checkpoint | None) -> bool:
    """Return whether the LoRA names that step, and has the down matrices of the step's checkpoint, if one is intact."""
    try:
        in_lora = _starts_of_down_matrices([file])
        if read_header(file).metadata.get("ss_steps") != str(step):
            return False
    except (OSError, UserError):
        return False
    if checkpoint:
        with suppress(OSError, UserError):
            in_checkpoint = _starts_of_down_matrices(checkpoint.files("ema") or checkpoint.files("weights"))
            if in_lora != in_checkpoint:
                return not checkpoint.is_intact()
    return True


def _starts_of_down_matrices(files: list[Path]) -> set[bytes]:
    """Return the first bytes of each down matrix. Their names differ between a LoRA and its checkpoint."""
    starts = set()
    for file in files:
        offsets = read_header(file).starts
        with file.open("rb") as stream:
            for name in sorted(offsets, key=offsets.__getitem__):
                if "lora_A" in name or "lora_down" in name:
                    stream.seek(offsets[name])
                    starts.add(stream.read(_COMPARED_BYTES))
    return starts
