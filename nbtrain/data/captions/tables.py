"""Caption tables, as scripts, spreadsheets and other trainers write them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nbtrain.core.text import unfenced
from nbtrain.data.captions.caption_columns import CAPTION_COLUMNS, TAG_COLUMNS, ColumnInDoubt, is_among, pick_column

METADATA_NAME = re.compile(r"metadata\.(jsonl|json|csv|tsv)(\.txt|\.csv)?", re.IGNORECASE)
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
_HOLD_CAPTIONS = (*CAPTION_COLUMNS, "description")
_LONGEST_HEADER = 20_000
_JSON = re.compile(r"(?:\s++|(?:#|//).*+)*+[\[{]")


class TableError(Exception):
    """A table that cannot be read. The message follows its file name."""


class InvalidJson(TableError):
    pass


class SpiltCaption(TableError):
    pass


@dataclass(frozen=True)
class Table:
    records: list[tuple[str, Any]]
    """Each picture's name, with all that the table says of it: a dict by column, or a bare value."""
    has_columns: bool = True
    """False for kohya's tables, which hold a JSON record for each picture."""

    def text_columns(self) -> list[str]:
        """Return the columns that hold words in some row."""
        found: dict[str, None] = {}
        for _, record in self.records:
            found |= dict.fromkeys(column for column, cell in record.items() if _holds_words(cell))
        return list(found)

    def cells(self, column: str) -> list[Any]:
        return [record.get(column) for _, record in self.records]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, record in self.records for column in record))


def _holds_words(cell: Any) -> bool:
    return isinstance(cell, str | list | dict) and re.search(r"[^\W\d_]", str(cell)) is not None


def is_markup(value: Any) -> bool:
    """As downloaders save a post's description."""
    return isinstance(value, str) and re.search(r"</(p|a|div|span)>|<br ?/?>", value) is not None


def caption_and_tags(record: Any, given: str | None) -> tuple[Any, Any]:
    """Return the caption and the tags in a JSON record about one picture. Raises `ColumnInDoubt`."""
    if not isinstance(record, dict):
        return record, None
    filled = [key for key, value in record.items() if value and not is_markup(value)]
    if given:
        key = pick_column(filled, given, ())
        if key and is_among(key, TAG_COLUMNS):
            return None, record[key]
        return record.get(key), None
    tags = pick_column(filled, None, TAG_COLUMNS)
    named = [key for key in filled if is_among(key, CAPTION_COLUMNS) and key != tags]
    # Cameras and downloaders write a description too.
    described = [key for key in filled if is_among(key, ("description",))]
    if len({str(record[key]) for key in named}) > 1 or (described and not named):
        raise ColumnInDoubt([*(named or described), *filter(None, [tags])])
    return record[named[0]] if named else None, record.get(tags)


def rows_of(text: str, known_column: Callable[[list[str]], str | None]) -> list[dict[str, Any]]:
    """Whatever its columns are called. A CSV file's header is the line in whose cells `known_column` finds one."""
    text = unfenced(text)
    if _JSON.match(text):
        return json_rows(text)
    lines = (re.split(r"[,;\t|]", line.replace('"', "")) for line in text[:_LONGEST_HEADER].split("\n")[:50])
    return _csv_rows(text, next(filter(None, map(known_column, lines)), None))


def read_table(text: str, file_column: str | None, caption_column: str | None = None) -> Table:
    """Read a JSON or CSV table that names pictures. Raises `TableError`."""
    text = unfenced(text)
    is_json = _JSON.match(text)
    rows = json_rows(text) if is_json else _csv_rows(text, file_column, caption_column)
    if is_json and len(rows) == 1 and not _names_a_file(rows[0], file_column):
        lists = [
            value for value in rows[0].values() if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        if not lists:  # kohya's tables are one object, with a picture's name or path as each key
            return Table(list(rows[0].items()), has_columns=False)
        rows = _coco_rows(rows[0]) or [row for row in max(lists, key=len) if isinstance(row, dict)]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    files = pick_column(columns, file_column, FILE_COLUMNS)
    if rows and files is None:
        raise TableError(f"no column of file names among {few(columns)}. Call it file_name, or set image_column")
    # Rows that were typed by hand may spell a column in several ways.
    spelling = {column: pick_column(columns, column, ()) or column for column in columns if column.strip()}
    records = []
    for row in rows:
        record = {spelling[column]: cell for column, cell in row.items() if column in spelling}
        if name := str(record.pop(files or "", None) or "").strip():
            records.append((name, record))
    return Table(records)


def _names_a_file(row: dict[str, Any], file_column: str | None) -> bool:
    return isinstance(row.get(pick_column(row, file_column, FILE_COLUMNS) or ""), str)


def _coco_rows(table: dict[str, Any]) -> list[dict[str, Any]]:
    with suppress(KeyError, TypeError):
        names = {image["id"]: image["file_name"] for image in table["images"]}
        return [{"file_name": names[one["image_id"]], "caption": one["caption"]} for one in table["annotations"]]
    return []


def few(columns: list[str]) -> list[str]:
    """Return as much of the columns' names as a message has room for."""
    return [column[:60] for column in columns[:20]]


def plain_json(text: str) -> str:
    """Without what people add by hand: lines of comment, and a comma before a closing bracket."""
    string = r'("(?:\\(?s:.)|[^"\\]++)*+"?)'
    text = re.sub(rf"(?m){string}|^[ \t]*+(?:#|//).*+", r"\1", text)
    return re.sub(rf"{string}|,(?=\s*+[}}\]])", r"\1", text)


def json_rows(text: str) -> list[dict[str, Any]]:
    """One object a line, or spread over lines, or all in one list."""
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # pandas writes NaN for an empty cell
    between = re.compile(r"(?:[\s,\[\]]++|(?:#|//).*+)*+")
    text = plain_json(text)
    rows, position = [], 0
    while (gap := between.match(text, position)) and gap.end() < len(text):
        try:
            row, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, gap.end()) + 1
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "a value is too long or too deep"
            raise InvalidJson(
                f'line {line} is not valid JSON ({reason}). Write {{"file_name": "a.jpg", "text": "..."}}'
            ) from None
        if isinstance(row, dict):
            rows.append(row)
    return rows


def _csv_rows(text: str, file_column: str | None, caption_column: str | None = None) -> list[dict[str, Any]]:
    lines = text.split("\n")
    # The header may stand below a title, and it shows which separator is used.
    for start, line in enumerate(lines[:50]):
        if len(line) > _LONGEST_HEADER:
            continue
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if len(header) > 1 and pick_column(header, file_column, FILE_COLUMNS):
                if separator == ",":
                    _refuse_spilt_captions(lines, start, caption_column)
                return _rows_below(header, "\n".join(lines[start + 1 :]), separator, start + 1)
    if not text.strip():
        return []
    raise TableError(f"no header with a {file_column or 'file_name'} column. Make the first line: file_name,text")


def _refuse_spilt_captions(lines: list[str], start: int, caption_column: str | None) -> None:
    """Raise where a comma may have carried the rest of a caption into the next column. The header is line `start`."""
    header = next(csv.reader([lines[start].rstrip(", ")], skipinitialspace=True))
    column = pick_column(header[:-1], caption_column, _HOLD_CAPTIONS)
    if column is None:
        return
    place = header.index(column)
    try:
        rows = list(_with_source(lines, start + 1))
    except csv.Error:
        return  # `_rows_below` says what is wrong
    # A program writes every cell. By hand, people leave out the last ones, which makes room for a spill.
    is_ragged = any(place < len(cells) < len(header) for _, _, cells in rows)
    for number, source, cells in rows:
        if len(cells) <= place + 1 or not cells[place].strip() or not cells[place + 1].strip():
            continue
        if '"' + cells[place].replace('"', '""') + '"' in source:
            continue
        reads_on = f"{cells[place]}, {cells[place + 1]}" in source and ", " not in lines[start]
        if reads_on or is_ragged:
            raise SpiltCaption(
                f"in line {number}, a comma may have carried part of the caption into the column {header[place + 1]}."
                " Put its caption in quotes"
            )


def _with_source(lines: list[str], start: int) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the line number, the text and the cells of each CSV row from line `start` on."""
    reader = csv.reader((line + "\n" for line in lines[start:]), skipinitialspace=True)
    first = start
    for cells in reader:
        end = start + reader.line_num
        yield first + 1, "\n".join(lines[first:end]), cells
        first = end


def _rows_below(header: list[str], text: str, separator: str, lines_above: int) -> list[dict[str, Any]]:
    while not header[-1].strip():
        header.pop()
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, last = [], len(header) - 1
    try:
        for cells in reader:
            if any(
                re.search(rf"\n[^\n]*\.(jpe?g|png|webp|heic)\s*{re.escape(separator)}", cell, re.I) for cell in cells
            ):
                raise TableError(f"a quote in the row of {cells[0]} is never closed. Close it, or remove it")
            # A caption typed by hand spills past the last column at each comma.
            spilt = [cell for cell in cells[last:] if cell.strip()]
            if len(spilt) > 1 and not is_among(header[-1], _HOLD_CAPTIONS):
                raise TableError(
                    f"line {lines_above + reader.line_num} has more cells than the header. Put its caption in quotes"
                )
            if cells != header:
                rows.append(dict(zip(header, [*cells[:last], f"{separator} ".join(spilt)], strict=False)))
    except csv.Error as error:
        raise TableError(f"line {lines_above + reader.line_num}: {error}. Check its quotes") from None
    return rows
