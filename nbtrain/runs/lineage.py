"""A run's lineage: which call of `train` made each of its steps."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel


class Leg(BaseModel):
    """One call of `train`. It holds the steps after `start`, up to where the next leg starts."""

    id: str
    start: int = 0
    began: float = 0
    """Seconds since 1970, but always later than every leg that this one knew of."""
    changes: list[str] = []
    """The settings that it changed, in words."""
    settings: dict[str, Any] = {}
    """Its values of the settings that a later leg may change."""
    adopted: list[str] | None = None
    """For a run of format 1, whose checkpoints name no leg: their marks."""
