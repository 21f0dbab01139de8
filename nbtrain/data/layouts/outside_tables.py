"""Notice a caption table that lies one folder above the job's photos."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.core.text import decode_text, fold
from nbtrain.data.captions import caption_columns
from nbtrain.data.captions.tables import TABLE_NAME, InvalidJson, TableError, read_table
from nbtrain.data.layouts.names import stem
from nbtrain.data.layouts.text_files import MAX_TABLE_MIB
from nbtrain.settings.job import Job


def ask_about_table_outside(images: Path, uncaptioned: list[str], job: Job, findings: Findings) -> None:
    """Add a question if a table beside `images` names some of its `uncaptioned` photos.

    Such a table is never used, since a run keeps only what lies inside `images`.
    """
    if not uncaptioned or caption_columns.is_off(job.caption_column):
        return
    # A row may give its path from the photos' folder, or from the table's.
    stems = set()
    for photo in uncaptioned:
        stems.add(stem(photo))
        stems.add(stem(f"{images.name}/{photo}"))
    for table in _tables_in(images.parent):
        if any(_is_one_of(name, stems, images) for name in _names_in(table, job)):
            message = (
                f"names your photos, but is not read, since it lies outside {images.name}. Set images to the folder"
                ' that holds both, move it in with the photos, or set caption_column = "off" to do without it'
            )
            findings.ask("table_outside", str(table), message, "caption_column", [caption_columns.NO_COLUMN])
            return


def _tables_in(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if TABLE_NAME.fullmatch(file.name) and file.is_file())
    except OSError:
        return []


def _names_in(table: Path, job: Job) -> list[str]:
    """Return the files that a table may name. It is not part of the job, so it is no error if it cannot be read."""
    try:
        with table.open("rb") as stream:
            text = decode_text(stream.read(MAX_TABLE_MIB * 2**20), table.name)
    except (OSError, UserError):
        return []
    try:
        records = read_table(text, job.image_column).records
    except InvalidJson:
        return text.split('"')[1::2]  # a stray comma must not hide that its strings name the photos
    except TableError:
        return []
    return [name for name, record in records if record]


def _is_one_of(name: str, stems: set[str], images: Path) -> bool:
    """Return whether a row's file name means one of the photos with these stems."""
    if stem(posixpath.normpath(fold(name))) not in stems:
        return False
    path = images.parent / name
    if path.is_relative_to(images):
        return True
    return not os.path.exists(path)  # otherwise it means a file of the same name beside the table
