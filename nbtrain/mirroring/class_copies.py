"""A run that outlives its machine keeps its generated class images, so that the next need not draw them again."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.run_folder import CLASS_IMAGES, FORM, RECORD, SPARE_PREFIX
from nbtrain.mirroring.kept_photos import own_folder
from nbtrain.runs import manifest, placing
from nbtrain.runs.manifest import Entry
from nbtrain.runs.placing import Say
from nbtrain.runs.sums import Sum
from nbtrain.settings.job import Job

_NAMES = "[0-9]" * 5 + ".png"


class ClassCopies:
    def __init__(self, job: Job, cached: list[Path], say: Say) -> None:
        self.output, self.say = Path(job.output), say
        self.homes = {folder: own_folder(job, CLASS_IMAGES) / folder.name for folder in cached}
        self.stored: set[Path] = set()

    def fetch(self) -> None:
        """Into the cache, also from the other attempts of the run's project."""
        project = self.output.parent
        others = sorted(file.parent for file in project.glob(f"*/{RECORD}")) if (project / FORM).is_file() else []
        for run in dict.fromkeys([self.output, *others] if self.homes else []):
            self._fetch_from(run)

    def _fetch_from(self, run: Path) -> None:
        """A picture that has no entry yet counts if it is as nbtrain saved it."""
        listed: dict[Path, set[Sum]] = {}
        for entry in manifest.read(run):
            for name, expected in entry.files.items():
                listed.setdefault(run / name, set()).add(expected)
        damaged = 0
        for cached in self.homes:
            homes = [run / f"{prefix}{CLASS_IMAGES}" / cached.name for prefix in ("", SPARE_PREFIX)]
            for file in [file for home in homes for file in home.glob(_NAMES) if not (cached / file.name).exists()]:
                with suppress(OSError):
                    if Sum.of(file) in listed[file] if file in listed else pictures.is_whole(file):
                        placing.copy_beside(file, cached / file.name)
                    else:
                        damaged += 1
        if damaged:
            self.say(f"{damaged} of the class images in {run} are damaged, and will be made again.")

    def follow(self, event: events.Event) -> None:
        """Store pictures as they are drawn. A full disk must not end the job."""
        is_drawing = isinstance(event, events.Progress) and event.stage == events.Stage.CLASS_IMAGES
        if is_drawing or isinstance(event, events.ClassImages):
            with suppress(OSError, UserError):
                self.store(is_complete=not is_drawing)

    def store(self, is_complete: bool) -> None:
        """The entry is written only for a set that `is_complete`, so that there is one and not a hundred."""
        for cached, home in self.homes.items():
            sums = {
                file: Sum.of(file) for file in sorted(cached.glob(_NAMES)) if is_complete or file not in self.stored
            }
            for file in sums.keys() - self.stored:
                if not sums[file].is_met_by(home / file.name) and pictures.is_whole(file):
                    placing.copy_over(self.output, file, home / file.name, self.say)
                self.stored.add(file)
            if sums and is_complete:
                name = home.relative_to(self.output).as_posix()
                files = {f"{name}/{file.name}": one for file, one in sums.items()}
                Entry(run=self.output, kind="class images", name=name, files=files).save()
