"""One line for the many files that have the same thing said about them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

_MOST_APART = 3
# What differs from file to file: sizes, shares, quoted text and other files' names.
_PARTICULARS = re.compile(r'\d+|(?<=not see ").*|(?<=duplicate of ).*|(?<=^names ).*(?=, which)')


def summed_up(warnings: Iterable[tuple[str, str]], skipped: Iterable[tuple[str, str]] = ()) -> list[str]:
    said = list(warnings)
    warned = set(said)
    said += [(file, f"skipped, {reason}") for file, reason in skipped if (file, f"is not used: {reason}") not in warned]
    kinds = defaultdict(list)
    for file, remark in said:
        kinds[_PARTICULARS.sub("", remark)].append((file, remark))
    return [line for alike in kinds.values() for line in _lines(alike)]


def _lines(alike: list[tuple[str, str]]) -> list[str]:
    if len(alike) <= _MOST_APART:
        return [f"{file}: {remark}" for file, remark in alike]
    (first, remark), (second, _) = alike[:2]
    if all(other == remark for _, other in alike):
        return [f"{first}, {second} and {len(alike) - 2} more: {remark}"]
    return [f"{first}: {remark} (and {len(alike) - 1} more like it)"]
