"""Format 1 knew a run's files by their names. Give those that are whole the entries that they lack."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.files import read_json
from nbtrain.core.run_folder import SCORES
from nbtrain.models.header import read_header
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.manifest import Entry, Kind
from nbtrain.runs.record import Record, diffusers_twin, weights_name
from nbtrain.runs.sums import Sum, whole_size
from nbtrain.settings.job import Job
from nbtrain.settings.methods import Layout

_WEIGHTED_PARTS = {"unet", "vae", "text_encoder", "text_encoder_2"}


def adopt(run: Path, record: Record, checkpoints: list[Checkpoint], listed: list[Entry]) -> list[Entry]:
    """Also notes the checkpoints in the record's leg. Nothing is written, and no large file is hashed."""
    unnamed = {checkpoint.step: checkpoint for checkpoint in checkpoints if not checkpoint.leg}
    record.leg.adopted = sorted({*(record.leg.adopted or []), *(checkpoint.mark for checkpoint in unnamed.values())})
    job, taken, entries = Job(**record.job), {entry.name for entry in listed}, []
    usual = job.training_method.usual_layout

    def add(kind: Kind, name: str, step: int, files: dict[Path, Sum]) -> None:
        sums = {file.relative_to(run).as_posix(): one for file, one in files.items()}
        entries.append(Entry(run=run, kind=kind, name=name, files=sums, leg=record.leg.id, step=step))

    recorded = [(step, usual, name) for step, name in record.exports.items()]
    # `Run.export` recorded nothing. A checkpoint vouches for a LoRA, and makes any other layout again.
    unrecorded = [
        (step, layout, weights_name(record, step, layout))
        for step in sorted({*unnamed, *record.exports})
        for layout in job.training_method.layouts
        if (layout == "lora" or step not in unnamed) and not (layout == usual and step in record.exports)
    ]
    for step, layout, name in recorded + unrecorded:
        path = run / name
        if name in taken:
            continue
        if _is_whole(path, layout, step, unnamed.get(step)):
            files = [path / "model_index.json", *path.glob("[!.]*/[!.]*")] if layout == "folder" else [path]
            files += [diffusers_twin(path)] if job.dora and layout == "lora" else []
            add(layout, name, step, {file: Sum(whole_size(file), None) for file in sorted(files)})
        elif (step, layout, name) in recorded:
            add(layout, name, step, {path: Sum(-1, None)})
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if SCORES not in taken:
            add("scores", SCORES, read_json(run / SCORES)["rows"][-1]["step"], {run / SCORES: Sum.of(run / SCORES)})
    return entries


def with_hashes(entry: Entry) -> Entry:
    files = {name: Sum.of(entry.run / name) for name in entry.files} if entry.is_intact() else entry.files
    return entry.model_copy(update={"files": files})


def _is_whole(path: Path, layout: Layout, step: int, checkpoint: Checkpoint | None) -> bool:
    if layout == "lora":
        return _is_the_lora(path, step, checkpoint)
    return _is_a_model(path) if layout == "folder" else whole_size(path) > 0


def _is_a_model(folder: Path) -> bool:
    try:
        parts = _WEIGHTED_PARTS & read_json(folder / "model_index.json").keys()
        return bool(parts) and all(any((folder / part).glob("*.safetensors")) for part in parts)
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _is_the_lora(file: Path, step: int, checkpoint: Checkpoint | None) -> bool:
    """Its down matrices are its checkpoint's, under other names."""
    try:
        ours = _down_matrices([file])
        if read_header(file).metadata.get("ss_steps") != str(step):
            return False
    except (OSError, UserError):
        return False
    with suppress(OSError, UserError):
        if checkpoint and ours != _down_matrices(checkpoint.files("ema") or checkpoint.files("weights")):
            return not checkpoint.is_intact()
    return True


def _down_matrices(files: list[Path]) -> set[bytes]:
    """How each begins."""
    beginnings = set()
    for file in files:
        starts = [start for name, start in read_header(file).starts.items() if "lora_A" in name or "lora_down" in name]
        with file.open("rb") as stream:
            for start in sorted(starts):
                stream.seek(start)
                beginnings.add(stream.read(12))
    return beginnings
