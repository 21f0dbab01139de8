"""`RunWriter`: keep a run's record, log and mirror up to date while its worker trains."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.mirroring.class_images import ClassImageBackup
from nbtrain.mirroring.mirror import Mirror
from nbtrain.runs import log
from nbtrain.runs.record import Record


@dataclass
class RunWriter:
    """Writes what the kernel knows about a run. The worker writes the checkpoints, previews and exports.

    Under torchrun, only the first process writes.
    """

    record: Record
    folder: Path
    """The run's folder, or its working copy."""
    copies: list[Path]
    """All folders that hold a copy of the run, with its own first."""
    mirror: Mirror | None = None
    class_images: ClassImageBackup | None = None
    """Set if the class images need a backup, and there is no mirror to make it."""

    def update(self, **changes: object) -> None:
        """Change these fields of the record, and save it."""
        self.record = self.record.model_copy(update=changes | {"revision": self.record.revision + 1})
        if self.mirror:
            self.mirror.record = self.record
        if hosts.is_main_process():
            with suppress(OSError):  # a full disk must not end training, and a failed checkpoint already reports it
                self.record.save(self.folder)

    def on_event(self, event: events.Event) -> None:
        """Log an event, and update the record and the mirror where it calls for that."""
        match event:
            case events.Exported():
                self.update()  # run.json lists the exports
            case events.LengthFixed(steps, minutes):
                self.update(job=self.record.job | {"steps": steps}, minutes=minutes)
            case events.Diverged(sound_step):
                self.update(sound_step=sound_step)
        if hosts.is_main_process() and not isinstance(event, events.Progress | events.ClassImages):
            log.append(self.folder, self.record.segment.id, event)
        if self.class_images:
            self.class_images.on_event(event)
        made_class_image = isinstance(event, events.Progress) and event.stage == events.Stage.CLASS_IMAGES
        changed_the_run = isinstance(event, events.Saved | events.Preview | events.Exported | events.LengthFixed)
        if self.mirror and (made_class_image or changed_the_run):
            self.mirror.request_sync()
