"""Read the captions in the tables that lie among the pictures, such as metadata.csv."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from typing import Any

from nbtrain.core.run_folder import FORM, MODEL_CAPTIONS
from nbtrain.core.text import fold
from nbtrain.data.captions import caption_columns
from nbtrain.data.captions.caption_columns import TAG_COLUMNS, ColumnInDoubt, is_among, pick_column
from nbtrain.data.captions.tables import (
    METADATA_NAME,
    TABLE_NAME,
    InvalidJson,
    Table,
    TableError,
    UnquotedComma,
    caption_and_tags,
    read_table,
    shortened,
)
from nbtrain.data.layouts.column_choice import ColumnChoice
from nbtrain.data.layouts.names import extension
from nbtrain.data.layouts.picture_index import PictureIndex
from nbtrain.data.layouts.sidecars import TAKEOUT_KEYS
from nbtrain.data.layouts.text_files import MAX_TABLE_MIB, UnreadableText, read_text
from nbtrain.data.layouts.trees import CAPTION_SUFFIXES, DOCUMENT_SUFFIXES

Captions = dict[str, tuple[str, ...]]
"""The captions of each picture."""
_PROJECT_FILES = (FORM, MODEL_CAPTIONS)
_WORD = re.compile(r"\w+")  # "creationTime" in '{"creationTime": 1}'


def table_rank(file: str) -> int:
    """Return a table's precedence. Of two tables that name one picture, the one with the lower rank counts."""
    if METADATA_NAME.fullmatch(posixpath.basename(file)):
        return 0
    if _is_named_for_captions(file):
        return 1
    return 2


class TableReader:
    """Reads tables in the order of `table_rank`, and reports the files that cannot be used."""

    def __init__(self, index: PictureIndex, columns: ColumnChoice, all_have_sidecars: bool) -> None:
        self.index = index
        self.columns = columns
        self.job = columns.job
        self.findings = columns.findings
        self.all_have_sidecars = all_have_sidecars
        self.unreadable: dict[str, str] = {}
        """The tables of unusual names that may hold captions but cannot be read, each with the reason."""
        self._has_caption_table = False
        """Whether a table that is named for captions has given some."""

    def read(self, file: str) -> Captions:
        """Return the captions in a text file that is no picture's sidecar. It may turn out not to be a table."""
        suffix = extension(file)
        if posixpath.basename(file) in _PROJECT_FILES or suffix in DOCUMENT_SUFFIXES:
            self.findings.skip("not_a_picture", file, "not a picture")
            return {}
        if suffix in CAPTION_SUFFIXES and not _has_usual_name(file):
            self._warn_unused(file, "a caption with no picture of that name")
            return {}
        if caption_columns.is_off(self.job.caption_column):
            self.findings.skip("not_the_caption_column", file, 'caption_column is "off"')
            return {}

        try:
            text = read_text(self.index.tree, file, MAX_TABLE_MIB)
        except UnreadableText as error:
            if _has_usual_name(file) or self.index.is_mentioned_in(error.start):
                self.findings.error("unreadable_text", file, str(error))
            else:
                self.findings.skip("not_a_picture", file, "not a picture, and no table of captions")
            return {}

        try:
            captions = self._captions_in(file, read_table(text, self.job.image_column, self.job.caption_column))
        except TableError as error:
            self._report_unreadable(file, text, error)
            return {}
        except ColumnInDoubt as doubt:
            self.columns.ask(file, doubt)
            return {}
        if captions and _is_named_for_captions(file):
            self._has_caption_table = True
        return captions

    def _captions_in(self, file: str, table: Table) -> Captions:
        """Match a table's rows to the pictures, and return their captions. Raises `TableError` or `ColumnInDoubt`."""
        records = [(name, record) for name, record in table.records if not self.index.is_left_out(file, name)]
        if not records:
            self.findings.skip("not_a_picture", file, "not a picture, and no table of these pictures")
            return {}
        names = [name for name, _ in records]
        matches = [self.index.find_for_row(file, name) for name in names]
        if not any(matches):
            if self.all_have_sidecars and _has_usual_name(file):
                self._warn_unused(file, "it names none of the pictures")
                return {}
            raise TableError(
                f"names none of the pictures, but files such as {names[0][:60]}. Correct the names, or set"
                ' caption_column = "off" to do without it'
            )

        for _, record in records:
            if isinstance(record, dict):
                self.columns.seen.update(record)
        if table.has_columns:
            self.columns.matched_settings.add("image_column")
            cells = self._cells_by_column(file, Table(records))
        else:
            cells = self._cells_by_key(file, records)

        found: dict[str, list[str]] = defaultdict(list)
        for name, pictures, (caption, tags) in zip(names, matches, cells, strict=True):
            captions = self.columns.captions_from(file, caption, tags)
            if not pictures:
                self.findings.warn("row_without_picture", file, f"names {name}, which is not there")
            elif captions and len(pictures) > 1:
                message = f"names {name}, which fits several pictures. Give its folder and its ending too"
                self.findings.error("ambiguous_row", file, message)
            elif captions:
                [picture] = pictures
                found[picture] += captions
        if not found:
            self._warn_unused(file, "it gives no picture a caption")
        return {picture: tuple(dict.fromkeys(texts)) for picture, texts in found.items()}

    def _cells_by_column(self, file: str, table: Table) -> list[tuple[Any, Any]]:
        """Return each row's caption and tags, for a table with columns."""
        given = self.job.caption_column
        if given:
            column = pick_column(table.columns, given, ())
            if not column:
                raise TableError(
                    f"no column {given} among {shortened(table.columns)}. Call it so, or change caption_column"
                )
        else:
            column = caption_columns.caption_column(table.text_columns(), table.cells, self.columns.trigger)
        if column is None or not self._holds_captions(file, column, table.cells(column)):
            return [(None, None)] * len(table.records)
        if is_among(column, TAG_COLUMNS):
            return [(None, cell) for cell in table.cells(column)]
        return [(cell, None) for cell in table.cells(column)]

    def _cells_by_key(self, file: str, records: list[tuple[str, Any]]) -> list[tuple[Any, Any]]:
        """Return each record's caption and tags, for a table in kohya's form."""
        given = self.job.caption_column
        bare_values = [record for _, record in records if not isinstance(record, dict)]
        if bare_values and not _has_usual_name(file):
            label = posixpath.splitext(posixpath.basename(file))[0]
            self.columns.require_chosen(label, bare_values)
        cells = [caption_and_tags(record, given) for _, record in records]

        objects = Table([(name, record) for name, record in records if isinstance(record, dict)])
        key = pick_column(objects.text_columns(), given, caption_columns.CAPTION_COLUMNS)
        if key and not self._holds_captions(file, key, objects.cells(key)):
            return [(None, None)] * len(cells)
        return cells

    def _holds_captions(self, file: str, column: str, cells: list[Any]) -> bool:
        """Return whether a table's likeliest column is to be used. Raises `ColumnInDoubt`.

        A licence or a scanned page is a "text" too, so the table's name or its cells have to bear that out.
        """
        if _is_named_for_captions(file) or not is_among(column, caption_columns.VAGUE_COLUMNS):
            return True
        if caption_columns.all_have_trigger(cells, self.columns.trigger):
            return True
        if self._has_caption_table or self.all_have_sidecars:
            return False
        self.columns.require_chosen(column, cells)
        return True

    def _report_unreadable(self, file: str, text: str, error: TableError) -> None:
        """Add an error, a warning or a skip, by how sure it is that the file was meant to give captions."""
        names_pictures = self.index.is_mentioned_in(text)
        if _has_usual_name(file):
            # Albums and other programs have a metadata.json too.
            stops_the_job = extension(file) != ".json" or names_pictures or isinstance(error, InvalidJson)
        else:
            stops_the_job = names_pictures and isinstance(error, InvalidJson | UnquotedComma)
        if stops_the_job:
            self.findings.error("unreadable_table", file, str(error), "caption_column")
            return

        is_from_takeout = not TAKEOUT_KEYS.isdisjoint(_WORD.findall(text[: 2**12]))
        may_hold_captions = names_pictures or "caption" in fold(file)
        if may_hold_captions and not is_from_takeout:
            self._warn_unused(file, str(error))
            self.unreadable[file] = str(error)
        else:
            self.findings.skip("not_a_picture", file, "not a picture, and no table of captions")

    def _warn_unused(self, file: str, reason: str) -> None:
        self.findings.warn("caption_unused", file, f"is not used: {reason}")


def _has_usual_name(file: str) -> bool:
    return TABLE_NAME.fullmatch(posixpath.basename(file)) is not None


def _is_named_for_captions(file: str) -> bool:
    name = fold(posixpath.basename(file))
    return _has_usual_name(name) or "caption" in name
