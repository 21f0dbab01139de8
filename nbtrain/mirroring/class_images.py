"""Back generated class images up in the run's folder, so that the next machine need not generate them again."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.run_folder import CLASS_IMAGES, FORM, RECORD, SPARE_PREFIX
from nbtrain.mirroring.kept_photos import own_folder
from nbtrain.runs import manifest, safe_files
from nbtrain.runs.checksums import Checksum
from nbtrain.runs.manifest import Entry
from nbtrain.runs.safe_files import Say
from nbtrain.settings.job import Job

_FILE_PATTERN = "[0-9]" * 5 + ".png"


class ClassImageBackup:
    """Copies class images between their folders in the cache and the run's folder."""

    def __init__(self, job: Job, cache_folders: list[Path], say: Say) -> None:
        self.output = Path(job.output)
        self.say = say
        self.backups = {folder: own_folder(job, CLASS_IMAGES) / folder.name for folder in cache_folders}
        """For each folder in the cache, its copy in the run."""
        self.stored: set[Path] = set()

    def restore(self) -> None:
        """Copy the images that the cache lacks into it, from the run and from the other attempts of its project."""
        if not self.backups:
            return
        runs = [self.output]
        project = self.output.parent
        if (project / FORM).is_file():
            runs += sorted(file.parent for file in project.glob(f"*/{RECORD}"))
        for run in dict.fromkeys(runs):
            self._restore_from(run)

    def on_event(self, event: events.Event) -> None:
        """Store images as they are generated. Errors are ignored, since a full disk must not end the job."""
        is_generating = isinstance(event, events.Progress) and event.stage == events.Stage.CLASS_IMAGES
        if is_generating or isinstance(event, events.ClassImages):
            with suppress(OSError, UserError):
                self.store(is_complete=not is_generating)

    def store(self, is_complete: bool) -> None:
        """Copy new images into the run. Only a complete set gets a manifest entry, so there is one, not a hundred."""
        for cached, backup in self.backups.items():
            files = sorted(cached.glob(_FILE_PATTERN))
            new_files = [file for file in files if file not in self.stored]
            for file in new_files:
                if not Checksum.of(file).matches(backup / file.name) and pictures.is_whole(file):
                    safe_files.copy_over(self.output, file, backup / file.name, self.say)
                self.stored.add(file)
            if files and is_complete:
                name = backup.relative_to(self.output).as_posix()
                checksums = {f"{name}/{file.name}": Checksum.of(file) for file in files}
                Entry(run=self.output, kind="class images", name=name, files=checksums).save()

    def _restore_from(self, run: Path) -> None:
        listed: dict[Path, set[Checksum]] = {}
        for entry in manifest.read(run):
            for name, expected in entry.files.items():
                listed.setdefault(run / name, set()).add(expected)

        damaged = 0
        for cached in self.backups:
            files = list((run / CLASS_IMAGES / cached.name).glob(_FILE_PATTERN))
            files += (run / f"{SPARE_PREFIX}{CLASS_IMAGES}" / cached.name).glob(_FILE_PATTERN)
            missing = [file for file in files if not (cached / file.name).exists()]
            for file in missing:
                with suppress(OSError):
                    if _is_intact(file, listed):
                        safe_files.copy_beside(file, cached / file.name)
                    else:
                        damaged += 1
        if damaged:
            self.say(f"{damaged} of the class images in {run} are damaged, and will be made again.")


def _is_intact(file: Path, listed: dict[Path, set[Checksum]]) -> bool:
    if file in listed:
        return Checksum.of(file) in listed[file]
    # Its set is not complete yet, so go by the hash that the picture carries itself.
    return pictures.is_whole(file)
