"""What a run's log and previews tell of its history, for a listener that was not there."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.run_folder import LOG, PREVIEWS
from nbtrain.runs.record import Record


def earlier(folders: list[Path], record: Record, step: int) -> events.Earlier:
    losses: dict[str, dict[int, float]] = {"Step": {}, "Validation": {}}
    for folder in folders:
        with suppress(OSError), (folder / LOG).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    event = json.loads(line)
                    if event["step"] <= step and record.holds_noted(event.get("leg", ""), event["step"]):
                        losses[event["event"]][event["step"]] = float(event["loss"])
    drawn = {file.name: file for folder in reversed(folders) for file in previews(folder, record)}
    shown = sorted((pictures.origin(file)[1], str(file)) for file in drawn.values())
    training, validation = (sorted(found.items()) for found in losses.values())
    return events.Earlier(step, record.job["steps"], training, validation, [one for one in shown if one[0] <= step])


def previews(run: Path, record: Record) -> list[Path]:
    files = [file for file in run.glob(f"{PREVIEWS}/step-*.png") if record.drew(file)]
    return sorted(files, key=lambda file: (pictures.origin(file)[1], len(file.name), file.name))
