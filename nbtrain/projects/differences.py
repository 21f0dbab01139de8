"""What has changed between two dicts of settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def changes_between(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are new in `after`, and None for each name that it no longer has."""
    return {name: after.get(name) for name in {**after, **before} if not is_same(before.get(name), after.get(name))}


def is_same(one: Any, other: Any) -> bool:
    """Return whether two values are equal, or one is the other as the form's text box has it."""
    if one == other:
        return isinstance(one, bool) == isinstance(other, bool)
    if isinstance(one, str) and isinstance(other, int | float):
        return one == str(other)
    return isinstance(other, str) and isinstance(one, int | float) and other == str(one)


def changed_captions(captions: dict[str, str], before: Any, after: dict[str, str]) -> dict[str, str]:
    """Return `captions` with the changes from `before` to `after`. What was typed for other photos stays."""
    changes = changes_between(before if isinstance(before, dict) else {}, after)
    for file, text in changes.items():
        if text is None and file in captions and captions[file] != before[file]:
            changes[file] = captions[file]
    return {file: text for file, text in (captions | changes).items() if text is not None}
