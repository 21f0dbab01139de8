"""Bring a run's record up to date, whatever its format."""

from __future__ import annotations

from typing import Any

from nbtrain.migrations import run_format_1, run_format_2


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored record in the current format."""
    if stored["format"] == 1:
        stored = run_format_1.upgraded(stored)
    if stored["format"] == 2:
        stored = run_format_2.upgraded(stored)
    # A run from before this setting kept every checkpoint, and continuing it must not delete any.
    return stored | {"job": {"keep_checkpoints": "all"} | stored["job"]}
