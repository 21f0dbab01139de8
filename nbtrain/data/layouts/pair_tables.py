"""Read pairs from a table that has one column of sources and one of targets."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.text import decode_text, fold
from nbtrain.data.captions.caption_columns import CAPTION_COLUMNS, pick_column
from nbtrain.data.captions.tables import Row, TableError, columns_of, read_rows
from nbtrain.data.layouts.names import path_endings, stem
from nbtrain.data.layouts.text_files import MAX_TABLE_MIB
from nbtrain.data.layouts.trees import TABLE_SUFFIXES, Tree
from nbtrain.settings.job import Job

SOURCE_COLUMNS = ("input", "source", "original", "conditioning", "condition", "cond", "control", "before", "lr", "lq")
TARGET_COLUMNS = ("edited", "target", "output", "after", "hr", "hq", "gt", "")
"""The empty name stands for a column that is only called `image` or `file_name`."""
INSTRUCTION_COLUMNS = ("editprompt", "instruction", "editinstruction", *CAPTION_COLUMNS)
_HEAD_BYTES = 2**14
_COLUMN_FILLER = re.compile(r"[\W_]+|image|img|file|name|path")  # all of "input_image_path" but "input"
_ABSOLUTE_PATH = re.compile(r"/|\w:/")  # "/data" or "c:/data"


@dataclass(frozen=True)
class ListedPair:
    """What a table says about one target picture."""

    source: str | None
    """None if the table names a file that is not there."""
    caption: Any
    unused: tuple[str, ...] = ()
    """Other sources, which earlier rows give the same picture."""


def side_column(columns: Iterable[str], given: str | None, usual: tuple[str, ...]) -> str | None:
    """Return the column for one side of a pair: the `given` one, or else the first of the `usual` names.

    `input`, `input_image` and `input_image_file_name` all count as the same name.
    """
    names = list(columns)
    wanted = usual
    if given:
        exact = pick_column(names, given, ())
        if exact:
            return exact
        wanted = (_side_name(given),)
    by_side_name = {_side_name(name): name for name in reversed(names)}
    for side_name in wanted:
        if by_side_name.get(side_name):
            return by_side_name[side_name]
    return None


def listed_pairs(
    tree: Tree, texts: list[str], pictures: list[str], job: Job, word: str | None = None
) -> dict[str, dict[str, ListedPair]]:
    """Return the pairs in each table that has a column of sources, by table and then by target picture.

    `word` names that column, in place of the job's first source.
    """
    word = word or job.source_word
    picture_stems = {stem(picture) for picture in pictures}
    found = {}
    for table in texts:
        if not table.lower().endswith(TABLE_SUFFIXES) or stem(table) in picture_stems:
            continue
        try:
            rows = _rows_if_about_pairs(tree, table, word)
        except (OSError, TableError, UserError):
            continue  # it is then read as a table of captions, which reports what is wrong
        pairs = _pairs_in(rows, posixpath.dirname(table), pictures, job, word)
        if any(pair.source for pair in pairs.values()):
            found[table] = pairs
    return found


def _side_name(column: str) -> str:
    return _COLUMN_FILLER.sub("", column.casefold())


def _rows_if_about_pairs(tree: Tree, table: str, source_word: str | None) -> list[Row]:
    # The form asks this again and again, so a table is parsed only if its start may name a column of sources.
    hints: tuple[str, ...] = SOURCE_COLUMNS
    if source_word:
        hints = (source_word[:3].lower(),)
    head = tree.read(table, _HEAD_BYTES).replace(b"\0", b"").decode("latin-1").lower()
    if not any(hint in head for hint in hints):
        return []
    text = decode_text(tree.read(table, MAX_TABLE_MIB * 2**20), table)
    return read_rows(text, lambda cells: side_column(cells, source_word, SOURCE_COLUMNS))


def _pairs_in(
    rows: list[Row], table_folder: str, pictures: list[str], job: Job, word: str | None
) -> dict[str, ListedPair]:
    """Return the pairs by their target. Of several rows for one target, the last counts."""
    columns = columns_of(rows)
    source_column = side_column(columns, word, SOURCE_COLUMNS)
    other_columns = [column for column in columns if column != source_column]
    target_column = side_column(other_columns, job.image_column, TARGET_COLUMNS)
    if not source_column or not target_column:
        return {}
    caption_column = pick_column(columns, job.caption_column, INSTRUCTION_COLUMNS) or ""
    by_ending = defaultdict(list)
    for picture in pictures:
        for ending in path_endings(fold(picture)):
            by_ending[ending].append(picture)

    pairs: dict[str, ListedPair] = {}
    for row in rows:
        target = _find_picture(row.get(target_column), table_folder, by_ending)
        if not target:
            continue
        source = _find_picture(row.get(source_column), table_folder, by_ending)
        unused: tuple[str, ...] = ()
        if target in pairs:
            earlier = pairs[target]
            unused = tuple(name for name in (*earlier.unused, earlier.source) if name and name != source)
        if source == target:
            source = None
        pairs[target] = ListedPair(source, row.get(caption_column), unused)
    return pairs


def _find_picture(cell: Any, table_folder: str, by_ending: dict[str, list[str]]) -> str | None:
    """Return the picture that a cell names. An absolute path is from another machine, so only its end counts."""
    typed = fold(str(cell).strip())
    is_absolute = _ABSOLUTE_PATH.match(typed)
    if is_absolute:
        paths = path_endings(typed)
    else:
        paths = [posixpath.normpath(posixpath.join(fold(table_folder), typed)), typed]
    candidates = next((by_ending[path] for path in paths if path in by_ending), [])
    for picture in candidates:
        if fold(picture) in paths:
            return picture
    if len(candidates) != 1:
        return None
    folder_and_name = "/".join(typed.split("/")[-2:])
    if is_absolute and folder_and_name not in by_ending:
        return None  # both sides often have the same name, so the folder has to match too
    return candidates[0]
