"""Parse JSON and CSV caption tables, as scripts, spreadsheets and other trainers write them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from nbtrain.core.text import unfenced
from nbtrain.data.captions.caption_columns import CAPTION_COLUMNS, TAG_COLUMNS, ColumnInDoubt, is_among, pick_column

# "metadata.jsonl", or "metadata.csv.txt" as Windows may save it
METADATA_NAME = re.compile(r"metadata\.(jsonl|json|csv|tsv)(\.txt|\.csv)?", re.IGNORECASE)
# The usual names of a caption table: also "meta_cap.json" and "captions.csv"
TABLE_NAME = re.compile(
    rf"{METADATA_NAME.pattern}|(meta_\w+|captions?)\.(jsonl|json|csv|tsv)|captions\.txt", re.IGNORECASE
)
FILE_COLUMNS = (
    "filename",
    "file",
    "imagefilename",
    "image",
    "imagepath",
    "filepath",
    "path",
    "imagename",
    "photo",
    "name",
)
_FREE_TEXT_COLUMNS = (*CAPTION_COLUMNS, "description")
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 50
_MAX_HEADER_LENGTH = 20_000
_LETTER = re.compile(r"[^\W\d_]")  # "a" or "犬"
_NOT_BLANK = re.compile(r"\S")
_HTML_TAG = re.compile(r"</(p|a|div|span)>|<br ?/?>")  # "</p>" or "<br>"
# "{" or "[", even below a line such as "// my notes", so that the error for that line is JSON's
_JSON_START = re.compile(r"(?:\s++|(?:#|//).*+)*+[\[{]")

Row = dict[str, Any]


class TableError(Exception):
    """A table that cannot be read. The message is written to follow the file's name."""


class InvalidJson(TableError):
    """A file that has a JSON syntax error."""


class UnquotedComma(TableError):
    """A CSV caption that seems to have been split in two by a comma."""


@dataclass(frozen=True)
class Table:
    """What a table says about each picture that it names."""

    records: list[tuple[str, Any]]
    """Pairs of a picture's name and its record, which is a dict by column or a bare value."""
    has_columns: bool = True
    """False for kohya's tables, which are one JSON object with a key for each picture."""

    @property
    def columns(self) -> list[str]:
        """Return the names of all columns, in the order in which they appear."""
        return columns_of(record for _, record in self.records)

    def text_columns(self) -> list[str]:
        """Return the columns that hold words in some row."""
        found = []
        for _, record in self.records:
            for column, cell in record.items():
                if isinstance(cell, str | list | dict) and _LETTER.search(str(cell)):
                    found.append(column)
        return list(dict.fromkeys(found))

    def cells(self, column: str) -> list[Any]:
        """Return the column's value in each row, with None where a row lacks it."""
        return [record.get(column) for _, record in self.records]


def read_table(text: str, file_column: str | None, caption_column: str | None = None) -> Table:
    """Parse a JSON or CSV table that names pictures. Raises `TableError`."""
    text = unfenced(text)
    if _JSON_START.match(text):
        return _json_table(_json_rows(text), file_column)
    if not text.strip():
        return Table([])
    rows = _csv_rows(text, lambda cells: pick_column(cells, file_column, FILE_COLUMNS), caption_column)
    if rows is None:
        raise TableError(f"no header with a {file_column or 'file_name'} column. Make the first line: file_name,text")
    return _table_of(rows, file_column)


def read_rows(text: str, find_column: Callable[[list[str]], str | None]) -> list[Row]:
    """Parse a JSON or CSV table with any columns. Raises `TableError`.

    A CSV file's header is the first line among whose cells `find_column` finds one. Without it, there are no rows.
    """
    text = unfenced(text)
    if _JSON_START.match(text):
        return _json_rows(text)
    return _csv_rows(text, find_column) or []


def read_record(text: str) -> Any:
    """Parse a JSON file about one picture. Raises `InvalidJson`."""
    try:
        return json.loads(unfenced(text), strict=False)
    except (ValueError, RecursionError) as error:
        raise _invalid_json(error) from None


def caption_and_tags(record: Any, given: str | None) -> tuple[Any, Any]:
    """Return the caption and the tags in a JSON record about one picture. Raises `ColumnInDoubt`.

    `given` is the job's `caption_column`.
    """
    if not isinstance(record, dict):
        return record, None
    filled_keys = [key for key, value in record.items() if value and not is_markup(value)]
    if given:
        key = pick_column(filled_keys, given, ())
        if key and is_among(key, TAG_COLUMNS):
            return None, record[key]
        return record.get(key), None

    tags_key = pick_column(filled_keys, None, TAG_COLUMNS)
    caption_keys = [key for key in filled_keys if is_among(key, CAPTION_COLUMNS) and key != tags_key]
    if caption_keys:
        if len({str(record[key]) for key in caption_keys}) == 1:
            return record[caption_keys[0]], record.get(tags_key)
        candidates = caption_keys
    else:
        # A description may be a caption, but cameras and downloaders write one too.
        candidates = [key for key in filled_keys if is_among(key, ("description",))]
        if not candidates:
            return None, record.get(tags_key)
    if tags_key:
        candidates.append(tags_key)
    raise ColumnInDoubt(candidates)


def is_markup(value: Any) -> bool:
    """Return whether a value is HTML, which is how downloaders save the description of a post."""
    return isinstance(value, str) and _HTML_TAG.search(value) is not None


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Return every key of these rows once, in the order in which they appear."""
    return list(dict.fromkeys(column for row in rows for column in row))


def shortened(columns: list[str]) -> list[str]:
    """Return as much of the columns' names as a message has room for."""
    return [column[:60] for column in columns[:20]]


def _table_of(rows: list[Row], file_column: str | None) -> Table:
    """Return the rows that name a file, as a table."""
    columns = columns_of(rows)
    file_key = pick_column(columns, file_column, FILE_COLUMNS)
    if rows and file_key is None:
        raise TableError(f"no column of file names among {shortened(columns)}. Call it file_name, or set image_column")
    # Rows that were typed by hand may spell a column in several ways.
    first_spelling = {column: pick_column(columns, column, ()) or column for column in columns if column.strip()}
    records = []
    for row in rows:
        record = {first_spelling[column]: cell for column, cell in row.items() if column in first_spelling}
        file_cell = record.pop(file_key or "", None)
        name = str(file_cell or "").strip()
        if name:
            records.append((name, record))
    return Table(records)


def _json_rows(text: str) -> list[Row]:
    """Return the objects in a JSON list, or in several JSON values that follow each other, as in JSON Lines."""
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # pandas writes NaN for an empty cell
    rows = []
    end = 0
    while next_value := _NOT_BLANK.search(text, end):
        try:
            value, end = decoder.raw_decode(text, next_value.start())
            rows += _objects_in(value)
        except (ValueError, RecursionError) as error:
            first_line = text.count("\n", 0, next_value.start()) + 1
            raise _invalid_json(error, first_line) from None
    return rows


def _objects_in(value: Any) -> list[Row]:
    if isinstance(value, dict):
        return [value]
    if isinstance(value, list):
        return [row for item in value for row in _objects_in(item)]
    return []


def _invalid_json(error: Exception, first_line: int = 1) -> InvalidJson:
    """Return the error to show for a JSON value that starts in `first_line` and cannot be parsed."""
    if not isinstance(error, json.JSONDecodeError):
        return InvalidJson(f"line {first_line} starts a JSON value that is too long or too deep. Shorten it")
    reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    if error.lineno != first_line:  # a quote or a bracket that is left open is only noticed further down
        reason += f", in the value that starts in line {first_line}"
    return InvalidJson(
        f"line {error.lineno} is not valid JSON ({reason}). Put names and texts in straight double quotes, close every"
        " bracket, and remove any comment or trailing comma"
    )


def _json_table(rows: list[Row], file_column: str | None) -> Table:
    """Return the table in a JSON file's objects. A lone object may be one row, or hold the whole table."""
    if len(rows) != 1:
        return _table_of(rows, file_column)
    [whole] = rows
    file_key = pick_column(whole, file_column, FILE_COLUMNS)
    if isinstance(whole.get(file_key or ""), str):
        return _table_of(rows, file_column)

    row_lists = [value for value in whole.values() if value and isinstance(value, list) and isinstance(value[0], dict)]
    if not row_lists:  # kohya's tables have a picture's name or path as each key
        return Table(list(whole.items()), has_columns=False)
    rows = _coco_rows(whole)
    if not rows:
        rows = [row for row in max(row_lists, key=len) if isinstance(row, dict)]
    return _table_of(rows, file_column)


def _coco_rows(whole: dict[str, Any]) -> list[Row]:
    """Return a row for each caption in a COCO annotation file, and none for any other file."""
    try:
        names = {image["id"]: image["file_name"] for image in whole["images"]}
        return [{"file_name": names[note["image_id"]], "caption": note["caption"]} for note in whole["annotations"]]
    except (KeyError, TypeError):
        return []


@dataclass(frozen=True, slots=True)
class _CsvRow:
    line_number: int
    text: str
    """The row as it stands in the file, with its quotes."""
    cells: list[str]


def _csv_rows(
    text: str, find_column: Callable[[list[str]], str | None], caption_column: str | None = None
) -> list[Row] | None:
    """Return the rows below a CSV file's header, or None if it has no header."""
    lines = io.StringIO(text).readlines()
    found = _find_header(lines, find_column)
    if found is None:
        return None
    header, separator = found
    body = _parse_csv(lines, header.line_number, separator)
    if separator == ",":
        _refuse_unquoted_commas(header, body, caption_column)

    # A line such as "b.png," inside a cell is the next row, which an open quote has swallowed.
    swallowed_row = re.compile(rf"\n[^\n]*\.(jpe?g|png|webp|heic)\s*{re.escape(separator)}", re.IGNORECASE)
    last = len(header.cells) - 1
    rows = []
    for row in body:
        if any(swallowed_row.search(cell) for cell in row.cells):
            raise TableError(f"a quote in the row of {row.cells[0]} is never closed. Close it, or remove it")
        if row.cells == header.cells:  # tables that were pasted together repeat it
            continue
        # A caption in the last column needs no quotes, since all further cells can only be parts of it.
        last_parts = [cell for cell in row.cells[last:] if cell.strip()]
        if len(last_parts) > 1 and not is_among(header.cells[last], _FREE_TEXT_COLUMNS):
            raise TableError(f"line {row.line_number} has more cells than the header. Put its caption in quotes")
        cells = [*row.cells[:last], f"{separator} ".join(last_parts)]
        rows.append(dict(zip(header.cells, cells, strict=False)))
    return rows


def _find_header(lines: list[str], find_column: Callable[[list[str]], str | None]) -> tuple[_CsvRow, str] | None:
    """Return the header, which may stand below a title, and the separator that it uses."""
    # csv.Sniffer goes by how often each sign occurs, so the commas in captions mislead it.
    for number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        if len(line) > _MAX_HEADER_LENGTH:
            continue
        for separator in _SEPARATORS:
            cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
            if len(cells) > 1 and find_column(cells):
                while not cells[-1].strip():
                    cells.pop()
                return _CsvRow(number, line, cells), separator
    return None


def _parse_csv(lines: list[str], lines_to_skip: int, separator: str) -> list[_CsvRow]:
    reader = csv.reader(lines[lines_to_skip:], delimiter=separator, skipinitialspace=True)
    rows = []
    start = lines_to_skip
    try:
        for cells in reader:
            end = lines_to_skip + reader.line_num
            rows.append(_CsvRow(start + 1, "".join(lines[start:end]), cells))
            start = end
    except csv.Error as error:
        raise TableError(f"line {lines_to_skip + reader.line_num}: {error}. Check its quotes") from None
    return rows


def _refuse_unquoted_commas(header: _CsvRow, body: list[_CsvRow], caption_column: str | None) -> None:
    """Raise `UnquotedComma` where a comma may have carried the rest of a caption into the next column."""
    column = pick_column(header.cells[:-1], caption_column, _FREE_TEXT_COLUMNS)
    if column is None:
        return
    index = header.cells.index(column)
    # A program writes every cell. People leave out the last ones, so an extra cell does not show in a row's length.
    has_short_rows = any(index < len(row.cells) < len(header.cells) for row in body)
    for row in body:
        if len(row.cells) <= index + 1:
            continue
        caption = row.cells[index]
        next_cell = row.cells[index + 1]
        if not caption.strip() or not next_cell.strip():
            continue
        quoted_caption = '"' + caption.replace('"', '""') + '"'
        if quoted_caption in row.text:
            continue
        # A space after the comma suggests a sentence, unless the header is spaced like that too.
        reads_as_sentence = f"{caption}, {next_cell}" in row.text and ", " not in header.text
        if reads_as_sentence or has_short_rows:
            raise UnquotedComma(
                f"in line {row.line_number}, a comma may have carried part of the caption into the column"
                f" {header.cells[index + 1]}. Put its caption in quotes"
            )
