"""Read a run's losses and previews back, so that a dashboard can show what happened before it was opened."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.run_folder import LOG, PREVIEWS
from nbtrain.runs.record import Record


def progress_until(folders: list[Path], record: Record, step: int) -> events.Earlier:
    """Return one event with the losses and previews of the record's history up to `step`, from all these copies."""
    files_by_name = {}
    for folder in reversed(folders):  # the run's own folder comes last, and wins
        for file in previews(folder, record):
            files_by_name[file.name] = file
    shown = []
    for file in files_by_name.values():
        _, preview_step = pictures.origin(file)
        if preview_step <= step:
            shown.append((preview_step, str(file)))

    logged = losses(folders, record)
    training = sorted(item for item in logged["Step"].items() if item[0] <= step)
    validation = sorted(item for item in logged["Validation"].items() if item[0] <= step)
    return events.Earlier(step, record.job["steps"], training, validation, sorted(shown))


def losses(folders: list[Path], record: Record) -> dict[str, dict[int, float]]:
    """Return the logged losses of the record's history, by their event ("Step" or "Validation") and their step."""
    found: dict[str, dict[int, float]] = {"Step": {}, "Validation": {}}
    for folder in folders:
        with suppress(OSError), (folder / LOG).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError, RecursionError):  # a damaged line, or another event
                    event = json.loads(line)
                    if event["step"] >= 0 and record.includes_output(event.get("leg", ""), event["step"]):
                        found[event["event"]][event["step"]] = float(event["loss"])
    return found


def previews(run: Path, record: Record) -> list[Path]:
    """Return the intact previews of the record's history, in order of steps."""
    files = []
    for file in run.glob(f"{PREVIEWS}/step-*.png"):
        if record.includes_output(*pictures.origin(file)) and pictures.is_whole(file):
            files.append(file)
    # Shorter names first, so that step-4-2.png comes before step-4-10.png.
    return sorted(files, key=lambda file: (pictures.origin(file)[1], len(file.name), file.name))
