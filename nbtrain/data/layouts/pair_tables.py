"""Pairs that a data set's columns, or a table beside the pictures, spell out."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.text import decode_text, fold
from nbtrain.data.captions.caption_columns import CAPTION_COLUMNS, pick_column
from nbtrain.data.captions.tables import TableError, rows_of
from nbtrain.data.layouts.caption_files import MOST_TABLE_MIB
from nbtrain.data.layouts.names import stem
from nbtrain.data.layouts.trees import TABLE_SUFFIXES, Tree
from nbtrain.settings.job import Job

SOURCE_COLUMNS = ("input", "source", "original", "conditioning", "condition", "cond", "control", "before", "lr", "lq")
TARGET_COLUMNS = ("edited", "target", "output", "after", "hr", "hq", "gt", "")
INSTRUCTION_COLUMNS = ("editprompt", "instruction", "editinstruction", *CAPTION_COLUMNS)
_HEAD_BYTES = 2**14


@dataclass(frozen=True)
class Listed:
    source: str | None
    """None if the table names a file that is not there."""
    caption: Any
    unused: tuple[str, ...] = ()
    """Other sources, which earlier rows give the same picture."""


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
    found, stems = {}, set(map(stem, pictures))
    # The form asks this again and again, so a table is read only if it may have such a column.
    column = re.compile("|".join([re.escape(job.source_word[:3])] if job.source_word else SOURCE_COLUMNS), re.I)
    for table in (name for name in texts if name.lower().endswith(TABLE_SUFFIXES) and stem(name) not in stems):
        with suppress(
            OSError, TableError, UserError
        ):  # it is then read as a table of captions, which says what is wrong
            if column.search(tree.read(table, _HEAD_BYTES).replace(b"\0", b"").decode("latin-1")):
                text = decode_text(tree.read(table, MOST_TABLE_MIB * 2**20), table)
                rows = rows_of(text, lambda cells: side_column(cells, job.source_word, SOURCE_COLUMNS))
                found[table] = _pairs_in(rows, posixpath.dirname(table), pictures, job)
    return {table: pairs for table, pairs in found.items() if pairs}


def _pairs_in(rows: list[dict[str, Any]], home: str, pictures: list[str], job: Job) -> dict[str, Listed]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    before = side_column(columns, job.source_word, SOURCE_COLUMNS)
    after = side_column([name for name in columns if name != before], job.image_column, TARGET_COLUMNS)
    if not (before and after):
        return {}
    caption = pick_column(columns, job.caption_column, INSTRUCTION_COLUMNS) or ""
    by_ending = defaultdict(list)
    for name in pictures:
        for ending in _endings(fold(name)):
            by_ending[ending].append(name)

    def picture(cell: Any) -> str | None:
        """A path from another machine counts by its end."""
        typed = fold(str(cell).strip().replace("\\", "/"))
        is_foreign = re.match(r"/|\w:/", typed)
        paths = _endings(typed) if is_foreign else [posixpath.normpath(posixpath.join(fold(home), typed)), typed]
        found = next(filter(None, map(by_ending.get, paths)), [])
        exact = [name for name in found if fold(name) in paths]
        is_sure = len(found) == 1 and (not is_foreign or "/".join(typed.split("/")[-2:]) in by_ending)
        return next(iter(exact or (found if is_sure else [])), None)

    pairs: dict[str, Listed] = {}
    for row in rows:
        if target := picture(row.get(after)):
            source, earlier = picture(row.get(before)), pairs.get(target, Listed(None, None))
            unused = tuple(one for one in (*earlier.unused, earlier.source) if one and one != source)
            pairs[target] = Listed(source if source != target else None, row.get(caption), unused)
    return pairs if any(one.source for one in pairs.values()) else {}


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
