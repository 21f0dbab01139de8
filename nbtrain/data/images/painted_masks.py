"""Store the masks that were painted or dropped in the form. They are kept in the project, by their photo's digest."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from nbtrain.core.files import publishing
from nbtrain.core.run_folder import FORM
from nbtrain.settings.job import Job

FOLDER = "painted-masks"
DROPPED = b""
"""In place of a mask's bytes: the photo has none, whatever its own files say."""


def folder_of(job: Job) -> Path | None:
    """Return where the job's painted masks are, or None if the job does not belong to a project."""
    project = Path(job.output).parent
    if not os.path.isfile(project / FORM):
        return None
    return project / FOLDER


def stamps(job: Job) -> dict[str, tuple[int, int]]:
    """Return the size and time of each mask that the job uses, by its photo's digest."""
    folder = folder_of(job)
    found = {}
    if folder and job.masks != "off":
        for file in folder.glob("*.png"):
            with suppress(OSError):
                found[file.stem] = (file.stat().st_size, file.stat().st_mtime_ns)
    return found


def file_in(folder: Path, photo_digest: str) -> Path:
    """Return the path of a photo's mask in the folder of painted masks."""
    return folder / f"{photo_digest}.png"


def save(folder: Path, photo_digest: str, png: bytes) -> None:
    """Write a photo's mask, or `DROPPED`, to the folder of painted masks."""
    with publishing(file_in(folder, photo_digest)) as file:
        file.write_bytes(png)
