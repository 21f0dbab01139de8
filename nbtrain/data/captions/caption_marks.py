"""Interpret the marks that kohya allows in a caption.

`{a|b}` is a wildcard, and `{{` and `}}` are plain braces. Tags before a `|||`, and after a second one, are neither
shuffled nor dropped. Tags that are joined by `;;;` are shuffled and dropped together.
"""

from __future__ import annotations

import itertools
import math
import random
import re

KEEP = "|||"
JOIN = ";;;"
MAX_EXPANSIONS = 64
"""Every expansion is encoded before training, so a caption with more combinations gets a sample of them."""
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\|[^{}]*\})")  # "{red|blue}", "{{" or "}}"


def has_marks(caption: str) -> bool:
    """Return whether the caption holds `|||` or `;;;`."""
    return KEEP in caption or JOIN in caption


def expand_wildcards(caption: str) -> list[str]:
    """Return the captions that the wildcards stand for. Every choice of every wildcard is in one of them."""
    if "{" not in caption:
        return [caption]
    choices = [_choices(part) for part in _BRACES.split(caption)]
    if math.prod(map(len, choices)) <= MAX_EXPANSIONS:
        combinations = list(itertools.product(*choices))
    else:
        combinations = _spread_evenly(choices, caption)
    return [" ".join("".join(parts).split()) for parts in combinations]


def without_marks(caption: str) -> str:
    """Return the caption as the model reads it, with commas in place of `|||` and `;;;`."""
    if not has_marks(caption):
        return caption
    first, middle, last = split_at_marks(caption)
    return joined([*first, *middle, *last])


def split_at_marks(caption: str) -> tuple[list[str], list[str], list[str]]:
    """Return the tags that stay first, those that may be shuffled and dropped, and those that stay last."""
    if KEEP not in caption:
        return [], _tags(caption), []
    first, _, rest = caption.partition(KEEP)
    middle, _, last = rest.partition(KEEP)
    return _tags(first), _tags(middle), _tags(last.replace(KEEP, ","))


def joined(tags: list[str]) -> str:
    """Return tags as one caption, with those that `;;;` held together set apart again."""
    parts = [part.strip() for tag in tags for part in tag.split(JOIN)]
    return ", ".join(part for part in parts if part)


def _tags(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]


def _choices(part: str) -> list[str]:
    """Return the texts that one piece of a caption may stand for."""
    if part in ("{{", "}}"):
        return [part[0]]
    if _BRACES.fullmatch(part):
        return part[1:-1].split("|")
    return [part]


def _spread_evenly(choices: list[list[str]], seed: str) -> list[tuple[str, ...]]:
    """Return a fixed sample of the combinations, in which each choice of a wildcard is about equally common."""
    count = max(MAX_EXPANSIONS, *map(len, choices))
    generator = random.Random(seed)
    columns = []
    for options in choices:
        column = itertools.islice(itertools.cycle(options), count)
        # Of Python's generator, only random() is promised to stay the same between versions.
        columns.append(sorted(column, key=lambda _: generator.random()))
    return list(zip(*columns, strict=True))
