"""`History`: what all copies of a run say together. The newest work that is intact decides, wherever it lies."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.copies import Copy
from nbtrain.runs.manifest import Entry, Kind
from nbtrain.runs.record import Record
from nbtrain.runs.sums import Check, Glance, Sum
from nbtrain.settings.methods import METHODS

Work = Checkpoint | Entry
"""A checkpoint or an export."""


class History:
    """The first of `folders` is the run's own, and the others are working copies. Reading changes none of them.

    Unless it is `thorough`, large files pass by their size until they are used. `record` names the line to follow,
    for a leg that is under way.
    """

    def __init__(self, folders: list[Path], thorough: bool = False, record: Record | None = None) -> None:
        self.folders, self.copies = folders, [Copy.read(folder) for folder in folders]
        self.check: Check = Sum.is_met_by if thorough else Glance()
        found = [one for copy in self.copies for one in copy.records()]
        # Of two records of format 1, the one in the run's own folder is the later: every start wrote both.
        self.records = _one_for_each_leg(sorted(found, key=lambda one: (-one.leg.began, -one.revision)))
        self.all_checkpoints = [self._named(one, copy) for copy in self.copies for one in copy.checkpoints]
        self.all_entries = [entry for copy in self.copies for entry in copy.entries]
        self.record = record or self._ruling_record()

    @property
    def ruling(self) -> Record:
        """`record`, for a folder that has to be a run."""
        if self.record is None:
            raise self.copies[0].damage or UserError(
                f"{self.folders[0]} is not a run: it has no run.json. Give the folder that the job named as output."
            )
        return self.record

    def record_at(self, step: int) -> Record:
        """Return the current record, with the settings that `step` was trained with."""
        record = self.ruling
        leg = record.leg_at(step)
        if leg.id == record.leg.id:
            return record
        # A leg that has no settings of its own may have left a whole record in its checkpoints.
        own_record = next((one for one in self.records if one.leg.id == leg.id), record)
        settings = leg.settings or own_record.leg_settings
        changed = [name for name, value in settings.items() if record.job.get(name) != value]
        return record.model_copy(update={"job": record.job | settings, "given": sorted({*record.given, *changed})})

    @property
    def newest_time(self) -> float:
        return max((record.leg.began for record in self.records), default=0.0)

    @functools.cached_property
    def steps(self) -> list[int]:
        """Those with an intact checkpoint or export."""
        return sorted({work.step for work in self._usable() if work.is_intact(self.check)})

    @functools.cached_property
    def step(self) -> int:
        return next((work.step for work in self._usable() if work.is_intact(self.check)), 0)

    @property
    def recorded_step(self) -> int:
        """The highest that was saved, whether or not it is still whole."""
        return max((work.step for work in self._usable()), default=0)

    @property
    def is_finished(self) -> bool:
        """The last step's export proves it too, since the final run.json may not have arrived."""
        if not self.record or self.step != self.record.job["steps"]:
            return False
        usual = METHODS[self.record.job["method"]].usual_layout
        return self.record.status == "finished" or self.entry(usual, self.step, self.check) is not None

    @property
    def state(self) -> tuple[object, ...]:
        """Changes when another job, or a file that arrives late, moves the run on."""
        return (self.record and self.record.leg.id, self.newest_time, self.step)

    def checkpoint_steps(self) -> list[int]:
        """Those that can be trained on from, or exported anew."""
        return [step for step in self.steps if self.checkpoint(step)]

    def has(self, step: int) -> bool:
        return any(work.step == step and work.is_intact(self.check) for work in self._usable())

    def checkpoint(self, step: int | None = None, at_most: int | None = None) -> Checkpoint | None:
        """The intact one at `step`, or the newest, with every byte checked."""
        candidates = [one for one in self._usable() if isinstance(one, Checkpoint) and step in (None, one.step)]
        candidates.sort(key=lambda one: (-one.step, not one.is_exact))
        return next((one for one in candidates if (at_most is None or one.step <= at_most) and one.is_intact()), None)

    def checkpoints_in(self, folder: Path) -> list[Checkpoint]:
        """This history's, intact or not, oldest first."""
        return [one for one in self.all_checkpoints if one.run == folder and self.holds(one)]

    def entries(self, kind: Kind, step: int) -> list[Entry]:
        """This history's, intact or not."""
        return [entry for entry in self.all_entries if (entry.kind, entry.step) == (kind, step) and self.holds(entry)]

    def entry(self, kind: Kind, step: int, check: Check = Sum.is_met_by) -> Entry | None:
        return next((entry for entry in self.entries(kind, step) if entry.is_intact(check)), None)

    def holds(self, work: Work) -> bool:
        return bool(self.record and self.record.holds(work.leg, work.step))

    def holder(self, work: Work) -> Record | None:
        """The newest record whose history this is part of."""
        return next((record for record in self.records if record.holds(work.leg, work.step)), None)

    def works(self) -> list[Work]:
        """Of every line, with the highest steps first. Exports come before checkpoints, which cost more to check."""
        exports = [entry for entry in self.all_entries if entry.is_export]
        return sorted([*exports, *self.all_checkpoints], key=lambda work: -work.step)

    def _usable(self) -> list[Work]:
        sound = self.record.sound_step if self.record else None
        return [work for work in self.works() if self.holds(work) and (sound is None or work.step <= sound)]

    def _named(self, checkpoint: Checkpoint, copy: Copy) -> Checkpoint:
        if checkpoint.leg:
            return checkpoint
        legs = (record.lineage[0] for record in [*filter(None, [copy.record]), *self.records])
        return replace(checkpoint, leg=next((leg.id for leg in legs if checkpoint.mark in (leg.adopted or [])), ""))

    def _ruling_record(self) -> Record | None:
        """A leg that has saved nothing rules only if it goes on from the newest work."""
        legs = [leg for record in self.records for leg in record.lineage]
        order = list(dict.fromkeys(leg.id for leg in sorted(legs, key=lambda leg: -leg.began)))
        for work in sorted(
            (work for work in self.works() if work.leg in order), key=lambda work: order.index(work.leg)
        ):
            if (record := self.holder(work)) and work.is_intact(self.check):
                return record
        return next(iter(self.records), None)


def _one_for_each_leg(newest_first: list[Record]) -> list[Record]:
    """A leg of format 1 has adopted what any of its copies has."""
    latest: dict[str, Record] = {}
    for record in newest_first:
        leg = latest.setdefault(record.leg.id, record).leg
        if leg.adopted is not None:
            leg.adopted = sorted({*leg.adopted, *(record.leg.adopted or [])})
    return list(latest.values())
