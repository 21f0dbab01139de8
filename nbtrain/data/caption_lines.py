"""What several lines, or a list, mean as captions: one that was wrapped, one tag on each, or one caption on each."""

from __future__ import annotations

import itertools
import re
from typing import Any

from nbtrain.core.text import PLACEHOLDER, tidy
from nbtrain.data.captions import has_word

AS_TAGS = "has one tag on each line, which make one caption"
AS_SEVERAL = "has several captions, one on each line; each draw takes one of them"
AS_WRAPPED = "has one caption on several lines. For several captions, put the trigger word in each"
_JOINING = "and|or|but|with|without|of|in|on|at|by|to|from|under|over|near|beside|behind|against|while|as|is|are|its"
_ENDS_OPEN = re.compile(rf"(?i)(?:[,;:-]|\b(?:a|an|the|{_JOINING}))$")
_GOES_ON = re.compile(rf"(?i),|(?:the|it|he|she|they|his|her|their|there|that|which|{_JOINING}|[a-z]{{3,}}ing)\b(?!,)")
_MOST_WORDS_IN_A_TAG = 4


def from_lines(text: str, trigger: str | None) -> tuple[tuple[str, ...], str]:
    """The captions, and for a text that can be read in more than one way, the way that it was."""
    lines = list(filter(None, map(tidy, text.splitlines())))
    if len(lines) < 2:
        return tuple(lines), ""
    if _are_tags(lines, trigger):
        return (", ".join(lines),), AS_TAGS
    captions, was_guessed = [[lines[0]]], False
    for before, line in itertools.pairwise(lines):
        is_open = _ENDS_OPEN.search(before[-12:]) is not None and not (before[-1] == "," and _names(line, trigger))
        if is_open or (_GOES_ON.match(line) and not _names(line, trigger)):
            captions[-1].append(line)
            was_guessed |= not is_open
        else:
            captions.append([line])
    found = tuple(dict.fromkeys(" ".join(parts).replace(" ,", ",") for parts in captions))
    return found, AS_SEVERAL if len(found) > 1 else AS_WRAPPED * was_guessed


def from_cell(value: Any, trigger: str | None, is_tags: bool = False) -> tuple[str, ...]:
    """A value of a table, a data set or a JSON file."""
    if isinstance(value, dict):  # tags with their confidence, or captions by their author
        value = list(value) if all(isinstance(one, int | float) for one in value.values()) else list(value.values())
    if isinstance(value, list):
        flat = [one for item in value for one in (item if isinstance(item, list) else [item])]
        texts = [text for one in flat if isinstance(one, str | int | float) and (text := tidy(str(one)))]
        are_tags = texts and (is_tags or _are_tags(texts, trigger))
        return (", ".join(texts),) if are_tags else tuple(dict.fromkeys(texts))
    text = "" if value is None else str(value)
    if is_tags and "," not in text and ("_" in text or len(text.split()) > 2):  # as boorus write them
        return from_cell(text.split(), trigger, is_tags)
    # A cell is one caption, paragraphs and all, unless each of its lines is about the subject.
    found = from_lines(text, trigger)[0]
    return found if len(found) < 2 or all(_names(one, trigger) for one in found) else (tidy(text),)


def with_tags(captions: tuple[str, ...], tags: tuple[str, ...]) -> tuple[str, ...]:
    """As kohya joins a caption and its tags, but for those that the caption has already."""
    if not (captions and tags):
        return captions or tags
    each = [tag.strip() for tag in tags[0].split(",") if tag.strip()]
    return tuple(", ".join([text, *(tag for tag in each if not has_word(text, tag))]) for text in captions)


def _names(line: str, trigger: str | None) -> bool:
    return bool(PLACEHOLDER.search(line) or (trigger and has_word(line, trigger)))


def _are_tags(lines: list[str], trigger: str | None) -> bool:
    short = sum(
        len(line.split()) <= _MOST_WORDS_IN_A_TAG and not re.search(r",|^(?i:an?|the) ", line) for line in lines
    )
    are_short = short >= 0.75 * len(lines)
    is_wrapped = len(lines) == 2 and bool(_ENDS_OPEN.search(lines[0]) or (" " in lines[1] and _GOES_ON.match(lines[1])))
    return are_short and not is_wrapped and sum(_names(line, trigger) for line in lines) < 2
