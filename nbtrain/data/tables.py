"""Caption tables, as scripts, spreadsheets and other trainers write them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nbtrain.core.text import tidy, unfenced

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
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "additionalfeature", "tags", "txt")
TAG_COLUMNS = ("tags", "tagstringgeneral", "tagstring")
_LONGEST_HEADER = 20_000
_JSON = re.compile(r"(?:\s++|(?:#|//).*+)*+[\[{]")


class TableError(Exception):
    """A table that cannot be read. The message follows its file name."""


def pick_column(columns: Iterable[str], given: str | None, usual: tuple[str, ...]) -> str | None:
    """The column called `given`, or else the first of the `usual` names, whatever its case and spacing."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", "", name).casefold()

    by_plain_name = {plain(column): column for column in reversed(list(columns))}
    return next((by_plain_name[name] for name in ([plain(given)] if given else usual) if name in by_plain_name), None)


def other_caption_columns(columns: Iterable[str], used: str | None) -> list[str]:
    return [
        name for name in columns if pick_column([name], None, CAPTION_COLUMNS) and not pick_column([name], used, ())
    ]


def unused_columns(table: str, columns: list[str]) -> list[tuple[str, str]]:
    return [(table, f"its column {name} is not used; caption_column chooses") for name in columns]


def first_text(value: Any) -> str:
    """A cell as the first rules of reading took it: on one line, and only the first of a list."""
    if isinstance(value, list):
        return first_text(value[0]) if value else ""
    return "" if value is None else tidy(str(value))


@dataclass(frozen=True)
class Row:
    file: str
    caption: Any
    tags: Any = None


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    unused_columns: list[str] = field(default_factory=list)
    """Those that have a caption's name too."""
    has_named_captions: bool = True
    """False if their column was only the one that was left."""


def is_markup(value: Any) -> bool:
    """As downloaders save a post's description."""
    return isinstance(value, str) and re.search(r"</(p|a|div|span)>|<br ?/?>", value) is not None


def row_of(file: str, record: Any, caption_column: str | None) -> Row:
    """From all that a JSON file says about one picture."""
    if not isinstance(record, dict):
        return Row(file, record)
    filled = [key for key, value in record.items() if value and not is_markup(value)]
    caption = pick_column(filled, caption_column, tuple(name for name in CAPTION_COLUMNS if name not in TAG_COLUMNS))
    tags = None if caption_column and caption else pick_column(filled, None, TAG_COLUMNS)
    return Row(file, record.get(caption), record.get(tags))


def rows_of(text: str, known_column: Callable[[list[str]], str | None]) -> list[dict[str, Any]]:
    """Whatever its columns are called. A CSV file's header is the line in whose cells `known_column` finds one."""
    text = unfenced(text)
    if _JSON.match(text):
        return json_rows(text)
    lines = (re.split(r"[,;\t|]", line.replace('"', "")) for line in text[:_LONGEST_HEADER].split("\n")[:50])
    return _csv_rows(text, next(filter(None, map(known_column, lines)), None))


def read_table(text: str, file_column: str | None, caption_column: str | None) -> Table:
    text = unfenced(text)
    is_json = _JSON.match(text)
    rows = json_rows(text) if is_json else _csv_rows(text, file_column)
    # kohya's tables are one object, with a picture's name or path as each key.
    if (
        is_json
        and len(rows) == 1
        and not isinstance(rows[0].get(pick_column(rows[0], file_column, FILE_COLUMNS) or ""), str)
    ):
        inner = [
            value for value in rows[0].values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if not inner:
            return Table([row_of(file, record, caption_column) for file, record in rows[0].items()])
        rows = _coco_rows(rows[0]) or [row for row in max(inner, key=len) if isinstance(row, dict)]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    files = pick_column(columns, file_column, FILE_COLUMNS)
    if rows and files is None:
        raise TableError(f"no column of file names among {_few(columns)}. Call it file_name, or set image_column")
    others = [column for column in columns if column != files and column.strip()]
    captions = pick_column(others, caption_column, CAPTION_COLUMNS)
    if captions is None and len(others) == 1 and others != ["id"] and not caption_column:
        captions = others[0]
    if rows and captions is None:
        raise TableError(
            f"no column {caption_column or 'of captions'} among {_few(columns)}. Call it text, or set caption_column"
        )

    def cell(row: dict[str, Any], column: str | None) -> Any:
        return row[column] if column in row else row.get(pick_column(row, column, ()) or "")

    def row_from(name: Any, row: dict[str, Any]) -> Row:
        value = cell(row, captions)
        return Row(str(name).strip(), None, value) if holds_tags else Row(str(name).strip(), value)

    holds_tags = bool(captions and pick_column([captions], None, TAG_COLUMNS))
    unused = other_caption_columns(others, captions)
    named = [row_from(name, row) for row in rows if (name := cell(row, files)) and str(name).strip()]
    return Table(named, [] if caption_column else unused, bool(pick_column(others, caption_column, CAPTION_COLUMNS)))


def _coco_rows(table: dict[str, Any]) -> list[dict[str, Any]]:
    with suppress(KeyError, TypeError):
        names = {image["id"]: image["file_name"] for image in table["images"]}
        return [{"file_name": names[one["image_id"]], "text": one["caption"]} for one in table["annotations"]]
    return []


def _few(columns: list[str]) -> list[str]:
    return [column[:60] for column in columns[:20]]


def plain_json(text: str) -> str:
    """Without what people add by hand: lines of comment, and a comma before a closing bracket."""
    string = r'("(?:\\(?s:.)|[^"\\]++)*+"?)'
    text = re.sub(rf"(?m){string}|^[ \t]*+(?:#|//).*+", r"\1", text)
    return re.sub(rf"{string}|,(?=\s*+[}}\]])", r"\1", text)


def json_rows(text: str) -> list[dict[str, Any]]:
    """One object a line, or spread over lines, or all in one list."""
    decoder, between = json.JSONDecoder(strict=False), re.compile(r"(?:[\s,\[\]]++|(?:#|//).*+)*+")
    text = plain_json(text)
    rows, position = [], 0
    while (gap := between.match(text, position)) and gap.end() < len(text):
        try:
            row, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, gap.end()) + 1
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "a value is too long or too deep"
            raise TableError(
                f'line {line} is not valid JSON ({reason}). Write {{"file_name": "a.jpg", "text": "..."}}'
            ) from None
        if isinstance(row, dict):
            rows.append(row)
    return rows


def _csv_rows(text: str, file_column: str | None) -> list[dict[str, Any]]:
    lines = text.split("\n")
    # The header may stand below a title, and it shows which separator is used.
    for start, line in enumerate(lines[:50]):
        if len(line) > _LONGEST_HEADER:
            continue
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if len(header) > 1 and pick_column(header, file_column, FILE_COLUMNS):
                return _rows_below(header, "\n".join(lines[start + 1 :]), separator, start + 1)
    if not text.strip():
        return []
    raise TableError(f"no header with a {file_column or 'file_name'} column. Make the first line: file_name,text")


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
            if len(spilt) > 1 and not pick_column(header[-1:], None, CAPTION_COLUMNS):
                raise TableError(
                    f"line {lines_above + reader.line_num} has more cells than the header. Put its caption in quotes"
                )
            if cells != header:
                rows.append(dict(zip(header, [*cells[:last], f"{separator} ".join(spilt)], strict=False)))
    except csv.Error as error:
        raise TableError(f"line {lines_above + reader.line_num}: {error}. Check its quotes") from None
    return rows
