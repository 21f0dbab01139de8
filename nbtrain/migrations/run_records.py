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
    # What a run did before these settings were there. Continuing it must not delete a checkpoint, or add an adapter.
    what_it_did = {"keep_checkpoints": "all", "training_adapter": "off"}
    return stored | {"job": what_it_did | stored["job"]}
