"""`Project`: everything that a form can do, without the form."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import NbtrainError, UserError, listing
from nbtrain.core.job import Job
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location, counted, tidy
from nbtrain.data.check import OnProgress
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.projects import attempts, uploads
from nbtrain.projects.attempts import Attempt, Outlook
from nbtrain.projects.catalog import Catalog
from nbtrain.projects.draft import UPLOADS, Draft
from nbtrain.projects.edits import follow_the_name, follow_the_pictures
from nbtrain.projects.settings import Settings, as_stored
from nbtrain.runs.changes import photo_marks

NO_NAME = "Give your subject a name: a trigger word such as sks."


class Project:
    def __init__(self, folder: str | os.PathLike[str], on_progress: OnProgress = lambda done, total: None) -> None:
        self.folder = Path(clean_location(folder)).absolute()
        self.settings, self.catalog = Settings(self.folder), Catalog(on_progress)
        self.base: Base | None = None
        self.model_problem = ""
        self.attempts: list[Attempt] = []
        self._described: dict[str, Any] = {}

    @property
    def valid_job(self) -> Job | None:
        with suppress(UserError):
            return self.settings.job
        return None

    @property
    def awaits_photos(self) -> bool:
        return self.settings.draft.merged().get("images") == UPLOADS and not any(self.folder.glob("photos/[!.]*"))

    def look(self) -> None:
        """Catch up with the disk: the settings, the model, the photos and the attempts."""
        with self.settings.lock:
            if not (job := self.valid_job):
                return
            self._describe(job)
            self.attempts = attempts.read_attempts(Path(job.output))
            if self.awaits_photos:
                self.catalog.clear()
            elif self.base and self.catalog.follow(job, self.base):
                with suppress(OSError), self.settings.changing() as draft:
                    follow_the_pictures(draft, self.catalog.tiles)
                    follow_the_name(draft, self.catalog.tiles)

    def problems(self) -> dict[str, str]:
        """What stands in the way of training, by the setting or question that it is about."""
        try:
            job = self.settings.job
        except UserError as error:
            lines = [line.strip() for line in str(error).splitlines() if not line.endswith("problems:")]
            return {re.split(r"\W", line)[0]: line for line in lines}
        problems, catalog, excluded = {"model": self.model_problem}, self.catalog, set(job.excluded)
        tiles = [tile for tile in catalog.tiles if tile.file not in excluded]
        if not job.prompt and self.settings.draft.kind != "captioned" and not any(tile.written(job) for tile in tiles):
            return {"name": NO_NAME}
        faulty = [tile for tile in tiles if tile.look.error or not tile.caption(job)]
        lines = [f"{tile.file}: {catalog.judge(tile, job, excluded)[0][0]}." for tile in faulty[:4]]
        lines += [f"and {len(faulty) - 4} more"] if len(faulty) > 4 else []
        lines += [f"{file}: {remark}." for file, remark in catalog.findings.errors[:4]]
        found = listing("These have to be mended or removed:", lines) if lines else ""
        none_left = "Every photo is removed. Put some back, or add others." if catalog.tiles and not tiles else ""
        is_about_class = job.class_images and job.class_images in catalog.problem and catalog.tiles
        problems["class_images" if is_about_class else "images"] = catalog.problem or found or none_left
        return {name: text for name, text in problems.items() if text}

    def outlook(self) -> Outlook | None:
        job = self.valid_job
        if not (job and self.base and self.catalog.tiles) or self.problems():
            return None
        marks = photo_marks(self.catalog.photos(job), self.catalog.class_images) if self.attempts else {}
        with suppress(UserError):  # such as a missing init_lora, which training names
            return attempts.outlook(job, self.base, marks, self.attempts)
        return None

    def job(self) -> Job:
        """With the attempt that it would train as its output. Raises `UserError` while a setting is wrong."""
        self.look()
        job, outlook = self.settings.job, self.outlook()
        return job.replace(output=outlook.output) if outlook else job

    def begin(self) -> Job:
        """The job, with its attempt noted in the project."""
        job = self.job()
        if job.output != self.settings.job.output:
            self.update(output=job.output)
        return job

    def update(self, **settings: Any) -> None:
        refuse_tokens(settings)
        with self.settings.changing() as draft:
            draft.update(as_stored(settings), self.folder)

    def answer(self, question: str, value: str) -> None:
        refuse_tokens({question: value})
        with self.settings.changing() as draft:
            draft.answer(question, value)

    def fit(self, changes: dict[str, Any]) -> None:
        """Change settings for as long as the model and the method stay."""
        with self.settings.changing() as draft:
            before = {name: draft.settings.get(name) for name in changes} | draft.fitted
            draft.fitted = {}
            draft.update(as_stored(changes), self.folder)
            draft.fitted = before

    def load(self, path: str | os.PathLike[str]) -> None:
        file = Path(clean_location(path))
        job = Job.load(file if file.exists() and not (self.folder / file).exists() else self.folder / file)
        with self.settings.changing() as draft:
            draft.adopt(job, self.folder)

    def edit_captions(self, captions: dict[str, str]) -> dict[str, str]:
        """An empty one goes back to the photo's own, whose files are never touched. Returns the edits before."""
        refuse_tokens({"A caption": captions})
        with self.settings.changing() as draft:
            edits = dict(draft.settings.get("captions", {}))
            before = {file: edits.get(file, "") for file in captions}
            edits = {file: text for file, text in (edits | captions).items() if text.strip()}
            draft.update({"captions": edits or None}, self.folder)
            self._mark(draft, captions)
        return before

    def replace_in_captions(self, change: Callable[[str], str]) -> dict[str, str]:
        job = self.settings.job
        changed = {tile.file: (tile.caption(job), tidy(change(tile.caption(job)))) for tile in self.catalog.tiles}
        return self.edit_captions({file: new for file, (old, new) in changed.items() if new != old})

    def exclude(self, file: str, excluded: bool = True) -> None:
        """The file itself stays where it is."""
        with self.settings.changing() as draft:
            others = [name for name in draft.settings.get("excluded", []) if name != file]
            draft.update({"excluded": others + [file] * excluded or None}, self.folder)
            self._mark(draft, [file])

    def receive(self, files: list[tuple[str, Path]]) -> str:
        """Store uploads, and say what became of them."""
        with self.settings.changing() as draft:
            stored = uploads.store(files, self.folder / "photos", draft.uploads)
            names = [file.relative_to(self.folder / "photos").as_posix() for file in stored.files]
            elsewhere = draft.merged().get("images") not in (UPLOADS, None)
            if not elsewhere:
                # Whoever uploads a photo or a caption again wants it used.
                kept = [name for name in draft.settings.get("excluded", []) if name not in names]
                draft.update({"images": None, "excluded": kept or None}, self.folder)
        self.look()
        if stored.captions and not elsewhere:
            self.edit_captions(stored.captions)
        size = sum(file.stat().st_size for _, file in files) / 1e6
        received = f"Received {counted(len(names) + len(stored.captions), 'file')}, {size:.1f} MB."
        return received + (
            " The job still uses the photos that you named; empty Photos to use the uploads." * elsewhere
        )

    def _describe(self, job: Job) -> None:
        about = job.model_dump(include={"model", "revision", "family", "prediction_type", "config_from", "resolution"})
        if about != self._described or not self.base:
            try:
                self.base, self.model_problem, self._described = describe(job), "", about
            except NbtrainError as error:
                self.base, self.model_problem = None, str(error)

    def _mark(self, draft: Draft, files: Iterable[str]) -> None:
        wanted = set(files)
        draft.marks |= {
            tile.file: tile.look.photo.digest for tile in self.catalog.tiles if tile.file in wanted and tile.look.photo
        }
