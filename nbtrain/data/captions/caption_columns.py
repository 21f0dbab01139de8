"""Choose the column of a table, a data set or a JSON file that holds the captions, or ask."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from nbtrain.core.text import PLACEHOLDER
from nbtrain.data.captions.triggers import has_word
from nbtrain.settings.job import Job

NO_COLUMN = "off"
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "additionalfeature", "tags", "txt")
"""The usual names of a caption column, as `pick_column` compares them: in lower case, and without separators."""
TAG_COLUMNS = ("tags", "tagstringgeneral", "tagstring")
VAGUE_COLUMNS = ("text", "txt", "prompt", "additionalfeature")
"""Those of `CAPTION_COLUMNS` that often hold something else, such as a licence."""
COLUMN_NOT_FOUND = "column_not_found"
# "blip_caption" or "en_text", but not "negative_prompt"
_CAPTION_LIKE = re.compile(r"(?i)(?!neg).*(caption|description|prompt|(?<![a-z])text(?![a-z]))")
_MAX_LISTED = 12


class ColumnInDoubt(Exception):
    """It is not plain which column holds the captions. The message is written to follow the file's name."""

    def __init__(self, columns: list[str]) -> None:
        self.columns = [column[:60] for column in columns[:_MAX_LISTED]]
        named = " or ".join(f'"{column}"' for column in self.columns)
        super().__init__(f'may have the captions under {named}. Set caption_column to that name, or to "off" for none')

    @property
    def answers(self) -> list[str]:
        """Return the values of `caption_column` that settle the doubt."""
        return [*self.columns, NO_COLUMN]


def pick_column(columns: Iterable[str], given: str | None, usual: tuple[str, ...]) -> str | None:
    """Return the column called `given`, or else the first of the `usual` names, whatever its case and spacing."""
    wanted = usual
    if given:
        wanted = (_plain_name(given),)
    by_plain_name: dict[str, str] = {}
    for column in columns:
        by_plain_name.setdefault(_plain_name(column), column)
    for name in wanted:
        if name in by_plain_name:
            return by_plain_name[name]
    return None


def _plain_name(column: str) -> str:
    """Return "filename" for "File name" and for "file_name"."""
    return "".join(filter(str.isalnum, column)).casefold()


def is_off(given: str | None) -> bool:
    """Return whether the job's `caption_column` says that no column holds captions."""
    return (given or "").lower() == NO_COLUMN


def stated(job: Job) -> dict[str, str]:
    """Return the columns that the job wants a table to have, by setting."""
    if is_off(job.caption_column):  # no table is read
        return {}
    given = {"caption_column": job.caption_column, "image_column": job.image_column}
    return {setting: column for setting, column in given.items() if column}


def is_among(column: str, names: tuple[str, ...]) -> bool:
    """Return whether a column has one of these names."""
    return _plain_name(column) in names


def caption_column(columns: list[str], cells_of: Callable[[str], Iterable[Any]], trigger: str | None) -> str | None:
    """Return the one of these text columns that plainly holds captions. Raises `ColumnInDoubt` if that is not plain.

    It is plain if the column has a caption's name and no rival, or is the only one and always has the trigger word.
    """
    if not columns:
        return None
    named = [column for column in columns if is_among(column, CAPTION_COLUMNS)]
    with_trigger = [column for column in columns if all_have_trigger(cells_of(column), trigger)]
    if not named:
        if len(columns) == 1 and with_trigger:
            return columns[0]
        raise ColumnInDoubt(columns)

    # A rival has a name like a caption's, or has the trigger word where the named column lacks it.
    rivals = [column for column in columns if _CAPTION_LIKE.match(column)]
    if named[0] not in with_trigger:
        rivals += with_trigger
    elif len(named) == 1:
        rivals = [column for column in rivals if column in with_trigger]
    candidates = list(dict.fromkeys(named + rivals))
    if len(candidates) > 1:
        raise ColumnInDoubt(candidates)
    return named[0]


def may_be_keywords(tags: Iterable[str], trigger: str | None, job: Job) -> bool:
    """Return whether tags that stand alone may be a photo library's keywords, which would displace the trigger."""
    if job.caption_column or job.add_trigger or not trigger:
        return False
    return not any(has_word(text, trigger) or PLACEHOLDER.search(text) for text in tags)


def all_have_trigger(cells: Iterable[Any], trigger: str | None) -> bool:
    """Return whether some cells are filled, and each of those has the trigger word."""
    if trigger is None:
        return False
    is_any_filled = False
    for cell in cells:
        if not cell:
            continue
        if not has_word(str(cell), trigger):
            return False
        is_any_filled = True
    return is_any_filled
