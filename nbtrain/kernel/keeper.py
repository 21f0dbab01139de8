"""`Keeper`: keeps a run's record, log and mirror up to date while its worker trains."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.mirroring.class_copies import ClassCopies
from nbtrain.mirroring.mirror import Mirror
from nbtrain.runs import log
from nbtrain.runs.record import Record


@dataclass
class Keeper:
    """Under torchrun, only the first process writes."""

    record: Record
    folder: Path
    """The run's folder, or its working copy."""
    copies: list[Path]
    mirror: Mirror | None = None
    class_copies: ClassCopies | None = None
    """Where there is no mirror to keep them."""

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes | {"revision": self.record.revision + 1})
        if self.mirror:
            self.mirror.record = self.record
        if hosts.is_main_process():
            with suppress(OSError):  # a full disk must not end training, and a failed checkpoint already reports it
                self.record.save(self.folder)

    def note(self, event: events.Event) -> None:
        match event:
            case events.Exported():
                self.update()
            case events.Diverged(sound_step):
                self.update(sound_step=sound_step)
        if hosts.is_main_process() and not isinstance(event, events.Progress | events.ClassImages):
            log.append(self.folder, self.record.leg.id, event)
        if self.class_copies:
            self.class_copies.follow(event)
        drew_class_images = isinstance(event, events.Progress) and event.stage == events.Stage.CLASS_IMAGES
        if self.mirror and (drew_class_images or isinstance(event, events.Saved | events.Preview | events.Exported)):
            self.mirror.wanted.set()
