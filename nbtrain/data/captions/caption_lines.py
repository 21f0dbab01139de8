"""What several lines, or a list, mean as captions: one that was wrapped, one tag on each, or one caption on each."""

from __future__ import annotations

import itertools
import re
from typing import Any

from nbtrain.core.findings import Findings
from nbtrain.core.text import PLACEHOLDER, tidy
from nbtrain.data.captions.triggers import has_word
from nbtrain.settings.job import Job

_JOINING = "and|or|but|with|without|of|in|on|at|by|to|from|under|over|near|beside|behind|against|while|as|is|are|its"
_ENDS_OPEN = re.compile(rf"(?i)(?:[,;:-]|\b(?:a|an|the|{_JOINING}))$")
_GOES_ON = re.compile(rf"(?i),|(?:the|it|he|she|they|his|her|their|there|that|which|{_JOINING}|[a-z]{{3,}}ing)\b(?!,)")
_MOST_WORDS_IN_A_TAG = 4
_EMPTY_CELLS = ("None", "nan", "NaN", "null", "NULL", "<NA>")  # as Python, pandas and databases print one


def from_text(text: str, file: str, job: Job, trigger: str | None, findings: Findings) -> tuple[str, ...]:
    """Return the captions in a caption file or an edit. Where its lines leave a doubt, also ask about them."""
    lines = _lines(text)
    if len(lines) < 2 or job.caption_lines == "separate":
        return tuple(dict.fromkeys(lines))
    if _are_tags(lines, trigger):
        findings.note("lines_as_tags", file, "has one tag on each line, which make one caption")
        return (", ".join(lines),)
    if job.caption_lines == "join":
        return (_joined(lines),)
    captions = _grouped(lines, trigger)
    if all(_names(caption, trigger) for caption in captions):
        if len(captions) > 1:
            findings.note("several_captions", file, "has several captions; each draw takes one of them")
    elif not all(_is_open(line) for line in lines[:-1]):
        message = (
            'has several lines. Set caption_lines = "join" if they make one caption, or "separate" if each is a'
            " caption of its own"
        )
        findings.ask("caption_lines_in_doubt", file, message, "caption_lines", ["join", "separate"])
    return captions


def from_cell(value: Any, trigger: str | None, is_tags: bool = False) -> tuple[str, ...]:
    """A value of a table, a data set or a JSON file."""
    if isinstance(value, dict):  # tags with their confidence, or captions by their author
        value = list(value) if all(isinstance(one, int | float) for one in value.values()) else list(value.values())
    if isinstance(value, list):
        flat = [one for item in value for one in (item if isinstance(item, list) else [item])]
        texts = [text for one in flat if isinstance(one, str | int | float) and (text := tidy(_as_text(one)))]
        are_tags = texts and (is_tags or _are_tags(texts, trigger))
        return (", ".join(texts),) if are_tags else tuple(dict.fromkeys(texts))
    text = _as_text(value)
    if is_tags and "," not in text and ("_" in text or len(text.split()) > 2):  # as boorus write them
        return from_cell(text.split(), trigger, is_tags)
    # A cell is one caption, paragraphs and all, unless each of its lines is about the subject.
    lines = _lines(text)
    if len(lines) < 2:
        return tuple(lines)
    if _are_tags(lines, trigger):
        return (", ".join(lines),)
    found = _grouped(lines, trigger)
    return found if len(found) < 2 or all(_names(one, trigger) for one in found) else (tidy(text),)


def with_tags(captions: tuple[str, ...], tags: tuple[str, ...]) -> tuple[str, ...]:
    """As kohya joins a caption and its tags, but for those that the caption has already."""
    if not (captions and tags):
        return captions or tags
    each = [tag.strip() for tag in tags[0].split(",") if tag.strip()]
    return tuple(", ".join([text, *(tag for tag in each if not has_word(text, tag))]) for text in captions)


def _as_text(value: Any) -> str:
    text = str(value)
    return "" if text.strip() in _EMPTY_CELLS else text


def _lines(text: str) -> list[str]:
    return [line for line in map(tidy, text.splitlines()) if line]


def _grouped(lines: list[str], trigger: str | None) -> tuple[str, ...]:
    """Return the lines as captions, with each line that goes on from the one before joined to it."""
    captions = [[lines[0]]]
    for before, line in itertools.pairwise(lines):
        if _names(line, trigger):
            goes_on = _is_open(before) and not before.endswith(",")
        else:
            goes_on = _is_open(before) or _GOES_ON.match(line) is not None
        if goes_on:
            captions[-1].append(line)
        else:
            captions.append([line])
    return tuple(dict.fromkeys(map(_joined, captions)))


def _is_open(line: str) -> bool:
    """Return whether the line ends in the middle of a sentence or a list."""
    return _ENDS_OPEN.search(line[-12:]) is not None


def _joined(lines: list[str]) -> str:
    return " ".join(lines).replace(" ,", ",")


def _names(line: str, trigger: str | None) -> bool:
    return bool(PLACEHOLDER.search(line) or (trigger and has_word(line, trigger)))


def _are_tags(lines: list[str], trigger: str | None) -> bool:
    short = sum(
        len(line.split()) <= _MOST_WORDS_IN_A_TAG and not re.search(r",|^(?i:an?|the) ", line) for line in lines
    )
    are_short = short >= 0.75 * len(lines)
    is_wrapped = len(lines) == 2 and bool(_ENDS_OPEN.search(lines[0]) or (" " in lines[1] and _GOES_ON.match(lines[1])))
    return are_short and not is_wrapped and sum(_names(line, trigger) for line in lines) < 2
