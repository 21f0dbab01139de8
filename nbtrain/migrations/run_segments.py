"""Work out what older formats did not store about a run's segments, from the records of all its copies.

Format 1 had no segments. All that such a run did becomes one segment, which lists the fingerprints of its checkpoints
as `adopted`. Format 2 had segments, but did not store their settings. The records are changed in memory only.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol


class Segment(Protocol):
    """What this module needs of `nbtrain.runs.record.Segment`."""

    id: str
    settings: dict[str, Any]
    adopted: list[str] | None


class Record(Protocol):
    """What this module needs of `nbtrain.runs.record.Record`."""

    @property
    def segments(self) -> Sequence[Segment]:
        """The run's history, oldest first."""

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        """The settings of the last segment."""


def adopt(segment: Segment, fingerprints: Iterable[str]) -> None:
    """Claim these checkpoints of format 1 as the segment's."""
    segment.adopted = sorted({*(segment.adopted or []), *fingerprints})


def share_adopted(records: Sequence[Record]) -> None:
    """Have each record of format 1 claim the checkpoints of its other copies too."""
    segments = [record.segments[-1] for record in records if record.segments[-1].adopted is not None]
    for segment in segments:
        for other in segments:
            if other.id == segment.id:
                adopt(segment, other.adopted or [])


def segment_that_adopted(fingerprint: str, records: Sequence[Record]) -> str:
    """Return the id of the first segment that claims this checkpoint of format 1, or "" if none does."""
    for record in records:
        first = record.segments[0]
        if fingerprint in (first.adopted or []):
            return first.id
    return ""


def fill_in_settings(newest_first: Sequence[Record]) -> None:
    """Give each earlier segment that has no settings those of the last record that it wrote, if one is left."""
    own_settings: dict[str, dict[str, Any]] = {}
    for record in newest_first:
        own_settings.setdefault(record.segments[-1].id, record.adjustable_settings)
    for record in newest_first:
        for segment in record.segments[:-1]:
            if not segment.settings:
                segment.settings = own_settings.get(segment.id, {})
