"""Pairs that a data set's columns, or a table beside the pictures, spell out."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nbtrain.core.job import Job
from nbtrain.core.text import decode_text
from nbtrain.data.names import Namesakes, stem
from nbtrain.data.tables import CAPTION_COLUMNS, TableError, pick_column, rows_of
from nbtrain.data.trees import TABLE_SUFFIXES, Tree

SOURCE_COLUMNS = ("input", "source", "original", "conditioning", "condition", "cond", "control", "before", "lr", "lq")
TARGET_COLUMNS = ("edited", "target", "output", "after", "hr", "hq", "gt", "")
INSTRUCTION_COLUMNS = ("editprompt", "instruction", "editinstruction", *CAPTION_COLUMNS)
_MOST_BYTES = 2**28


@dataclass(frozen=True)
class Listed:
    source: str | None
    """None if the table names a file that is not there."""
    caption: Any


def side_column(columns: Iterable[str], given: str | None, usual: tuple[str, ...]) -> str | None:
    """`input`, `input_image` and `input_image_file_name` all name one side."""

    def bare(name: str) -> str:
        return re.sub(r"[\W_]+|image|img|file|name|path", "", name.casefold())

    names = list(columns)
    by_bare_name = {bare(name): name for name in reversed(names)}
    exact = pick_column(names, given, ()) if given else None
    return exact or next(filter(None, map(by_bare_name.get, [bare(given)] if given else usual)), None)


def listed_pairs(tree: Tree, texts: list[str], pictures: list[str], job: Job) -> dict[str, dict[str, Listed]]:
    """For each table that has a column of sources: what it says of each picture."""
    found, namesakes = {}, Namesakes({name: stem(name) for name in pictures})
    for table in (name for name in texts if name.lower().endswith(TABLE_SUFFIXES)):
        with suppress(OSError, TableError):  # it is then read as a table of captions, which says what is wrong
            rows = rows_of(decode_text(tree.read(table, _MOST_BYTES))[0])
            if pairs := _pairs_in(rows, posixpath.dirname(table), namesakes, job):
                found[table] = pairs
    return found


def _pairs_in(rows: list[dict[str, Any]], home: str, pictures: Namesakes, job: Job) -> dict[str, Listed]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    before = side_column(columns, job.source_word, SOURCE_COLUMNS)
    after = side_column([name for name in columns if name != before], job.image_column, TARGET_COLUMNS)
    if not (before and after):
        return {}
    caption = pick_column(columns, job.caption_column, INSTRUCTION_COLUMNS) or ""

    def picture(cell: Any) -> str | None:
        return pictures.find(stem(posixpath.normpath(posixpath.join(home, str(cell).strip().replace("\\", "/")))))

    return {
        name: Listed(picture(row.get(before)), row.get(caption)) for row in rows if (name := picture(row.get(after)))
    }
