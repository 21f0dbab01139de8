"""Turn a text or a table's cell into captions. Its lines may be one wrapped caption, tags, or a caption each."""

from __future__ import annotations

import itertools
import re
from typing import Any

from nbtrain.core.findings import Findings
from nbtrain.core.text import PLACEHOLDER, tidy
from nbtrain.data.captions.triggers import has_word
from nbtrain.settings.job import Job

_JOINING = "and|or|but|with|without|of|in|on|at|by|to|from|under|over|near|beside|behind|against|while|as|is|are|its"
_OPEN_ENDING = re.compile(rf"(?i)(?:[,;:-]|\b(?:a|an|the|{_JOINING}))$")  # "the" in "a dog sits on the"
# The start of a line that continues the one before: "with a ball" or "sitting on grass"
_CONTINUATION = re.compile(
    rf"(?i),|(?:the|it|he|she|they|his|her|their|there|that|which|{_JOINING}|[a-z]{{3,}}ing)\b(?!,)"
)
_MAX_WORDS_IN_A_TAG = 4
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
        return (_join_lines(lines),)
    captions = _group_lines(lines, trigger)
    if all(_has_trigger(caption, trigger) for caption in captions):
        if len(captions) > 1:
            findings.note("several_captions", file, "has several captions; training picks one of them each time")
    elif not all(_ends_open(line) for line in lines[:-1]):
        message = (
            'has several lines. Set caption_lines = "join" if they make one caption, or "separate" if each is a'
            " caption of its own"
        )
        findings.ask("caption_lines_in_doubt", file, message, "caption_lines", ["join", "separate"])
    return captions


def from_cell(value: Any, trigger: str | None, is_tags: bool = False) -> tuple[str, ...]:
    """Return the captions in a value of a table, a data set or a JSON file. With `is_tags`, it holds tags."""
    if isinstance(value, dict):
        if all(isinstance(item, int | float) for item in value.values()):  # tags with their confidence
            return _from_list(list(value), trigger, is_tags)
        return _from_list(list(value.values()), trigger, is_tags)  # captions by their author
    if isinstance(value, list):
        return _from_list(value, trigger, is_tags)

    text = _as_text(value)
    if is_tags and "," not in text and ("_" in text or len(text.split()) > 2):  # boorus put spaces between tags
        return _from_list(text.split(), trigger, is_tags)
    lines = _lines(text)
    if len(lines) < 2:
        return tuple(lines)
    if _are_tags(lines, trigger):
        return (", ".join(lines),)
    # A cell is one caption, paragraphs and all, unless each of its lines is about the subject.
    captions = _group_lines(lines, trigger)
    if len(captions) < 2 or all(_has_trigger(caption, trigger) for caption in captions):
        return captions
    return (tidy(text),)


def with_tags(captions: tuple[str, ...], tags: tuple[str, ...]) -> tuple[str, ...]:
    """Return each caption followed by the tags that it lacks, as kohya joins them. `tags` has one text at most."""
    if not captions:
        return tags
    if not tags:
        return captions
    single_tags = [tag.strip() for tag in tags[0].split(",") if tag.strip()]
    joined = []
    for caption in captions:
        new_tags = [tag for tag in single_tags if not has_word(caption, tag)]
        joined.append(", ".join([caption, *new_tags]))
    return tuple(joined)


def _from_list(values: list[Any], trigger: str | None, is_tags: bool) -> tuple[str, ...]:
    """Return one caption for a list of tags, and otherwise a caption for each item."""
    items = []
    for value in values:
        if isinstance(value, list):
            items += value
        else:
            items.append(value)
    texts = [tidy(_as_text(item)) for item in items if isinstance(item, str | int | float)]
    texts = [text for text in texts if text]
    if texts and (is_tags or _are_tags(texts, trigger)):
        return (", ".join(texts),)
    return tuple(dict.fromkeys(texts))


def _as_text(value: Any) -> str:
    text = str(value)
    if text.strip() in _EMPTY_CELLS:
        return ""
    return text


def _lines(text: str) -> list[str]:
    return [line for line in map(tidy, text.splitlines()) if line]


def _group_lines(lines: list[str], trigger: str | None) -> tuple[str, ...]:
    """Return the lines as captions, with each line that continues the one before joined to it."""
    groups = [[lines[0]]]
    for previous, line in itertools.pairwise(lines):
        if _has_trigger(line, trigger):
            continues = _ends_open(previous) and not previous.endswith(",")
        else:
            continues = _ends_open(previous) or _CONTINUATION.match(line) is not None
        if continues:
            groups[-1].append(line)
        else:
            groups.append([line])
    return tuple(dict.fromkeys(_join_lines(group) for group in groups))


def _ends_open(line: str) -> bool:
    """Return whether the line ends in the middle of a sentence or a list."""
    return _OPEN_ENDING.search(line[-12:]) is not None


def _join_lines(lines: list[str]) -> str:
    return " ".join(lines).replace(" ,", ",")


def _has_trigger(line: str, trigger: str | None) -> bool:
    if PLACEHOLDER.search(line):
        return True
    return bool(trigger and has_word(line, trigger))


def _are_tags(lines: list[str], trigger: str | None) -> bool:
    """Return whether the lines are one tag each: mostly short, not a wrapped sentence, and with one trigger at most."""
    if sum(_looks_like_a_tag(line) for line in lines) < 0.75 * len(lines):
        return False
    if len(lines) == 2:
        first, second = lines
        if _OPEN_ENDING.search(first):
            return False
        if " " in second and _CONTINUATION.match(second):
            return False
    return sum(_has_trigger(line, trigger) for line in lines) < 2


def _looks_like_a_tag(line: str) -> bool:
    if len(line.split()) > _MAX_WORDS_IN_A_TAG or "," in line:
        return False
    return not line.lower().startswith(("a ", "an ", "the "))
