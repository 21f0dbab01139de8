"""A table of captions that lies just outside the place that a job names as its photos."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.core.text import decode_text, fold
from nbtrain.data.captions import caption_columns
from nbtrain.data.captions.tables import TABLE_NAME, TableError, read_table
from nbtrain.data.layouts.caption_files import MOST_TABLE_MIB
from nbtrain.data.layouts.names import stem
from nbtrain.settings.job import Job


def ask_about_table_outside(images: Path, uncaptioned: list[str], job: Job, findings: Findings) -> None:
    """Ask if a table beside `images` names some of its `uncaptioned` photos. A run could not keep such a table."""
    if not uncaptioned or caption_columns.is_off(job.caption_column):
        return
    # A row may give its path from the table's folder, or from the photos'.
    stems = {stem(path) for photo in uncaptioned for path in (photo, f"{images.name}/{photo}")}
    for table in _tables_in(images.parent):
        if any(_is_one_of(name, stems, images) for name in _names_in(table, job)):
            message = (
                f"names your photos, but is not read, since it lies outside {images.name}. Set images to the folder"
                ' that holds both, move it in with the photos, or set caption_column = "off" to do without it'
            )
            findings.ask("table_outside", str(table), message, "caption_column", [caption_columns.NO_COLUMN])
            return


def _tables_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(file for file in folder.iterdir() if TABLE_NAME.fullmatch(file.name) and file.is_file())
    return []


def _names_in(table: Path, job: Job) -> list[str]:
    """Return the files that a table names. One that cannot be read is none of the job's business."""
    with suppress(OSError, UserError, TableError), table.open("rb") as stream:
        text = decode_text(stream.read(MOST_TABLE_MIB * 2**20), table.name)
        return [name for name, record in read_table(text, job.image_column).records if record]
    return []


def _is_one_of(name: str, stems: set[str], images: Path) -> bool:
    if stem(posixpath.normpath(fold(name))) not in stems:
        return False
    named = images.parent / name
    return named.is_relative_to(images) or not os.path.exists(named)  # else it is a namesake beside the table
