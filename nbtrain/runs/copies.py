"""Read one copy of a run: its records, checkpoints and manifest."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nbtrain.runs import adoption, manifest
from nbtrain.runs.checkpoints import Checkpoint, list_checkpoints
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import DamagedRecordError, Record, parse_record, read_record


@dataclass
class Copy:
    folder: Path
    checkpoints: list[Checkpoint]
    entries: list[Entry]
    record: Record | None = None
    """From run.json."""
    damage: DamagedRecordError | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        copy = cls(folder, list_checkpoints(folder), manifest.read(folder))
        try:
            copy.record = read_record(folder)
        except DamagedRecordError as error:
            copy.damage = error
        except OSError:
            pass  # a mount that has dropped
        if copy.record and copy.record.leg.adopted is not None:
            copy.entries += adoption.adopt(folder, copy.record, copy.checkpoints, copy.entries)
        return copy

    def records(self) -> list[Record]:
        """run.json's, and for every other leg the copy in its last checkpoint."""
        found = {self.record.leg.id: self.record} if self.record else {}
        for checkpoint in reversed(self.checkpoints):
            if checkpoint.leg not in found:
                with suppress(ValueError, KeyError, TypeError):
                    found[checkpoint.leg] = parse_record(checkpoint.state["record"])
        return list(found.values())
