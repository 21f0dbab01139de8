"""Choose the column of a table, a data set or a JSON file that holds the captions, or ask."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from nbtrain.data.triggers import has_word

NO_COLUMN = "off"
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "additionalfeature", "tags", "txt")
TAG_COLUMNS = ("tags", "tagstringgeneral", "tagstring")
_MOST_LISTED = 12


class ColumnInDoubt(Exception):
    """Several columns, or none by its name, could hold the captions. The message follows the file's name."""

    def __init__(self, columns: list[str]) -> None:
        self.columns = [column[:60] for column in columns[:_MOST_LISTED]]
        named = " or ".join(f'"{column}"' for column in self.columns)
        super().__init__(f'may have the captions under {named}. Set caption_column to that name, or to "off" for none')

    @property
    def answers(self) -> list[str]:
        return [*self.columns, NO_COLUMN]


def pick_column(columns: Iterable[str], given: str | None, usual: tuple[str, ...]) -> str | None:
    """Return the column called `given`, or else the first of the `usual` names, whatever its case and spacing."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", "", name).casefold()

    by_plain_name = {plain(column): column for column in reversed(list(columns))}
    return next((by_plain_name[name] for name in ([plain(given)] if given else usual) if name in by_plain_name), None)


def is_off(given: str | None) -> bool:
    """Return whether the job's `caption_column` says that no column holds captions."""
    return (given or "").lower() == NO_COLUMN


def is_among(column: str, names: tuple[str, ...]) -> bool:
    """Return whether a column has one of these names."""
    return pick_column([column], None, names) is not None


def caption_column(columns: list[str], cells_of: Callable[[str], Iterable[Any]], trigger: str | None) -> str | None:
    """Return the one of these text columns that plainly holds captions. Raises `ColumnInDoubt` if that is not plain.

    It is plain if the column alone has a caption's name, or alone has the trigger word in every cell.
    """
    if not columns:
        return None
    named = [column for column in columns if is_among(column, CAPTION_COLUMNS)]
    if len(named) == 1:
        return named[0]
    if not named and len(columns) == 1 and all_hold(cells_of(columns[0]), trigger):
        return columns[0]
    raise ColumnInDoubt(named or columns)


def all_hold(cells: Iterable[Any], trigger: str | None) -> bool:
    """Return whether every cell that is filled has the trigger word."""
    return trigger is not None and all(has_word(str(cell), trigger) for cell in cells if cell)
