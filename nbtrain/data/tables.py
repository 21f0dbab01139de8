"""Caption tables: metadata.csv and metadata.jsonl, as scripts and spreadsheets write them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

from nbtrain.core.text import tidy, unfenced

TABLE_NAME = re.compile(r"metadata\.(jsonl|json|csv|tsv)(\.txt|\.csv)?", re.IGNORECASE)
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
_LONGEST_HEADER = 20_000


class TableError(Exception):
    """A table that cannot be read. The message follows its file name."""


def pick_column(columns: Iterable[str], given: str | None, usual: tuple[str, ...]) -> str | None:
    """The column called `given`, or else the first of the `usual` names, whatever its case and spacing."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", "", name).casefold()

    by_plain_name = {plain(column): column for column in reversed(list(columns))}
    return next((by_plain_name[name] for name in ([plain(given)] if given else usual) if name in by_plain_name), None)


def caption_text(value: Any) -> str:
    """A cell as a caption. Of several captions the first is used."""
    if isinstance(value, list):
        return caption_text(value[0]) if value else ""
    return "" if value is None else tidy(str(value))


def read_table(text: str, file_column: str | None, caption_column: str | None) -> list[tuple[str, str]]:
    """The file name and caption of each row."""
    text = unfenced(text)
    is_json = re.match(r"(?:\s++|(?:#|//).*+)*+[\[{]", text)
    rows = _json_rows(text) if is_json else _csv_rows(text, file_column)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    files = pick_column(columns, file_column, FILE_COLUMNS)
    if rows and files is None:
        raise TableError(f"no column of file names among {_few(columns)}. Call it file_name, or set image_column")
    others = [column for column in columns if column != files and column.strip()]
    captions = pick_column(others, caption_column, CAPTION_COLUMNS)
    if captions is None and len(others) == 1 and not caption_column:
        captions = others[0]
    if rows and captions is None:
        raise TableError(
            f"no column {caption_column or 'of captions'} among {_few(columns)}. Call it text, or set caption_column"
        )

    def cell(row: dict[str, Any], column: str | None) -> Any:
        return row[column] if column in row else row.get(pick_column(row, column, ()) or "")

    return [
        (str(name).strip(), caption_text(cell(row, captions)))
        for row in rows
        if (name := cell(row, files)) and str(name).strip()
    ]


def _few(columns: list[str]) -> list[str]:
    return [column[:60] for column in columns[:20]]


def _json_rows(text: str) -> list[dict[str, Any]]:
    """One object a line, or spread over lines, or all in one list."""
    decoder, between = json.JSONDecoder(strict=False), re.compile(r"(?:[\s,\[\]]++|(?:#|//).*+)*+")
    # Outside strings, a comma before a closing bracket means nothing.
    text = re.sub(r'(?s)("(?:\\.|[^"\\]++)*+"?)|,(?=\s*+[}\]])', r"\1", text)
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
