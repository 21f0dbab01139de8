"""`Project`: everything that a form can do, without the form."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import NbtrainError, UserError, listing
from nbtrain.core.job import POLICIES, Job
from nbtrain.core.limits import require_within_limits
from nbtrain.core.policy import Group
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location, counted, tidy
from nbtrain.data.check import OnProgress
from nbtrain.data.photos import Photo
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.projects import attempts, edits, uploads
from nbtrain.projects.attempts import Attempt, Outlook
from nbtrain.projects.catalog import Catalog
from nbtrain.projects.draft import ANSWERS, UNNAMED_KINDS, UPLOADS, Draft
from nbtrain.projects.settings import Settings, as_stored
from nbtrain.projects.vanished_photos import VanishedPhotos
from nbtrain.recipes.imported import Imported
from nbtrain.recipes.importing import import_recipe
from nbtrain.runs.changes import with_init_lora
from nbtrain.runs.output_check import check_output
from nbtrain.runs.pair_settings import for_base, with_found_sources

NO_NAME = "Give your subject a name: a trigger word such as sks."


class Project:
    def __init__(self, folder: str | os.PathLike[str], on_progress: OnProgress = lambda done, total: None) -> None:
        self.folder = Path(clean_location(folder)).absolute()
        self.photos = self.folder / UPLOADS
        self.settings, self.catalog = Settings(self.folder), Catalog(on_progress)
        self._earlier_catalog = Catalog(on_progress)
        self.base: Base | None = None
        self.model_problem = ""
        self.notes: list[str] = []
        self.attempts: list[Attempt] = []
        self._described: dict[str, Any] = {}
        self._scanned_job: Job | None = None
        self._refused: dict[str, str] = {}
        self._outlook: tuple[object, Outlook | None] = (None, None)
        self._vanished = VanishedPhotos()
        self._completed: tuple[Job, Job] | None = None
        """The settings' job, and that with what was found on the disk."""

    @property
    def valid_job(self) -> Job | None:
        with suppress(UserError):
            return self._current_job()
        return None

    @property
    def settled_job(self) -> Job | None:
        """With the defaults that follow from the model and the photos."""
        job = self.valid_job
        if not (job and self.base):
            return job
        job, count = job.for_family(self.base.spec), len(self.catalog.photos(job))
        return job.for_photos(count) if count else job

    @property
    def shown_job(self) -> Job | None:
        """While a setting is wrong, the photos are shown as the last valid job had them."""
        draft, last = self.settings.draft, self._scanned_job
        return self.valid_job or (
            last and last.model_copy(update={"captions": draft.captions, "excluded": draft.excluded})
        )

    @property
    def awaits_photos(self) -> bool:
        return self._uses_uploads(self.settings.draft) and not any(self.photos.glob("[!.]*"))

    def look(self) -> None:
        """Catch up with the disk: the settings, the model, the photos and the attempts."""
        with self.settings.lock:
            self._completed, self.notes, damage = None, [], {}
            if not (said := self.valid_job):
                return
            self.attempts = attempts.read_attempts(Path(said.output))
            job = with_found_sources(said, self.attempts[0].record if self.attempts else None, self.notes.append)
            try:
                job = job if self.awaits_photos else self._vanished.replaced_in(job, self.attempts, self.notes.append)
            except UserError as error:
                damage = {"images": str(error)}
            self._describe(job)
            self._refused = self._refusals(job) | damage
            job = for_base(job, self.base) if self.base and "method" not in self._refused else job
            self._completed, self._scanned_job = (said, job), job
            if self.awaits_photos:
                self.catalog.clear()
            elif self.base and self.catalog.follow(job, self.base):
                self._outlook = (None, None)
                with suppress(OSError), self.settings.changing() as draft:
                    edits.follow_the_pictures(draft, self.catalog.tiles)
                    edits.follow_the_name(draft, self.catalog.tiles)

    def problems(self) -> dict[str, str]:
        """What stands in the way of training, by the setting or question that it is about."""
        try:
            job = self._current_job()
        except UserError as error:
            lines = [line.strip() for line in str(error).splitlines() if not line.endswith("problems:")]
            return {re.split(r"\W", line)[0]: line for line in lines}
        problems, catalog, excluded = {"model": self.model_problem, **self._refused}, self.catalog, set(job.excluded)
        tiles = [tile for tile in catalog.tiles if not tile.is_in(excluded)]
        if (
            not job.prompt
            and self.settings.draft.kind not in UNNAMED_KINDS
            and not any(tile.chosen(job).texts for tile in tiles)
        ):
            return {"name": NO_NAME}
        faulty = [tile for tile in tiles if tile.look.error or tile.chosen(job).error(job)]
        lines = [f"{tile.file}: {catalog.judge(tile, job, excluded)[0][0]}." for tile in faulty[:4]]
        lines += [f"and {len(faulty) - 4} more"] if len(faulty) > 4 else []
        lines += [f"{file}: {remark}." for file, remark in catalog.findings.errors[:4]]
        found = listing("These have to be mended or removed:", lines) if lines else ""
        none_left = "Every photo is removed. Put some back, or add others." if catalog.tiles and not tiles else ""
        is_about_class = job.class_images and job.class_images in catalog.problem and catalog.tiles
        problems.setdefault("class_images" if is_about_class else "images", catalog.problem or found or none_left)
        return {name: text for name, text in problems.items() if text}

    def outlook(self) -> Outlook | None:
        job = self.valid_job
        if not (job and self.base and self.catalog.tiles) or self.problems():
            return None
        if self._outlook[0] != (question := (job, self.attempts)):
            self._outlook = (question, None)
            with suppress(UserError):  # a model that cannot be read, which training names
                self._outlook = (question, attempts.outlook(job, self.base, self._photos_of, self.attempts))
        return self._outlook[1]

    def job(self) -> Job:
        """With the attempt that it would train as its output. Raises `UserError` while a setting is wrong."""
        self.look()
        job, outlook = self._current_job(), self.outlook()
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

    def take_recipe(self, source: str) -> tuple[Imported, Callable[[], None]]:
        """Take over another trainer's settings. Returns them, and what undoes that."""
        imported = import_recipe(source, folder=self.folder)
        with self.settings.changing() as draft:
            before, now = copy.deepcopy(draft), draft.merged()
            imported = imported.keeping(now, self.folder)
            draft.adopt(imported.job, self.folder)
            draft.keep_edits(draft.captions | before.captions, list(dict.fromkeys(before.excluded + draft.excluded)))

        def undo() -> None:
            with self.settings.changing() as draft:
                # Edits that were made since then stay.
                job = imported.job
                captions = {file: text for file, text in draft.captions.items() if job.captions.get(file) != text}
                excluded = [file for file in draft.excluded if file in before.excluded or file not in job.excluded]
                for name in (*ANSWERS, "settings", "fitted"):
                    setattr(draft, name, copy.deepcopy(getattr(before, name)))
                draft.keep_edits(captions, excluded)

        return imported, undo

    def edit_captions(self, captions: dict[str, str]) -> dict[str, str]:
        """An empty one goes back to the photo's own, whose files are never touched. Returns the edits before."""
        refuse_tokens({"A caption": captions})
        with self.settings.changing() as draft:
            before = draft.captions
            draft.keep_edits({file: text for file, text in (before | captions).items() if text.strip()}, draft.excluded)
            draft.displaced = {file: text for file, text in draft.displaced.items() if file not in captions}
            edits.mark(draft, [tile for tile in self.catalog.tiles if tile.file in captions])
        return {file: before.get(file, "") for file in captions}

    def replace_in_captions(self, change: Callable[[str], str]) -> dict[str, str]:
        job = self.shown_job
        captions = {tile.file: tile.caption(job) for tile in self.catalog.tiles if job}
        return self.edit_captions(
            {
                file: new
                for file, old in captions.items()
                if (new := "\n".join(map(tidy, change(old).splitlines()))) != old
            }
        )

    def exclude(self, file: str, excluded: bool = True) -> None:
        """The file itself stays where it is."""
        tiles = [tile for tile in self.catalog.tiles if tile.file == file]
        with self.settings.changing() as draft:
            others = [name for name in draft.excluded if name != file and not any(tile.is_in([name]) for tile in tiles)]
            draft.keep_edits(draft.captions, others + [file] * excluded)
            edits.mark(draft, tiles)

    def receive(self, files: list[tuple[str, Path]]) -> str:
        """Store uploads, and say what became of them."""
        with self.settings.changing() as draft:
            stored = uploads.store(files, self.photos, draft.uploads, expects_pairs=draft.kind == "edit")
            if "images" not in draft.merged():
                draft.update({"images": None}, self.folder)
            if self._uses_uploads(draft):  # whoever uploads a photo again wants it used
                names = {file.relative_to(self.photos).as_posix() for file in set(stored.files) - stored.bystanders}
                draft.keep_edits(draft.captions, [name for name in draft.excluded if name not in names])
        self.look()
        size = sum(file.stat().st_size for _, file in files) / 1e6
        said = [f"Received {counted(len(stored.files), 'file')}, {size:.{1 if size > 1 else 2}f} MB."]
        for shelf, earlier in stored.replaced.items():
            names = {file.name for file in earlier[:3]}
            said.append(f"What was in {', '.join(sorted(names))} before is now in {shelf}.")
        if not self._uses_uploads(draft):
            said.append("The job still uses the photos that you named; empty Photos to use the uploads.")
        return " ".join(said)

    def _current_job(self) -> Job:
        """An edited caption changes the job without a look at the disk."""
        job = self.settings.job
        said, completed = self._completed or (job, job)
        if completed is said:
            return job
        if job is not said:
            before, now = said.given(), job.given()
            found = {name: one for name, one in completed.given().items() if one != before.get(name) == now.get(name)}
            self._completed = job, (completed := job.replace(**found))
        return completed

    def _photos_of(self, job: Job) -> tuple[list[Photo], dict[str, list[Photo]]]:
        """With the class images. An attempt may read them by earlier rules than the grid does."""
        catalog = self.catalog if job.reading == self.settings.job.reading else self._earlier_catalog
        if self.base and catalog is not self.catalog:
            catalog.follow(job, self.base)
        return catalog.photos(job), catalog.class_images

    def _uses_uploads(self, draft: Draft) -> bool:
        return self.folder / str(draft.merged().get("images")) == self.photos

    def _refusals(self, job: Job) -> dict[str, str]:
        """What `train` would refuse before it looks at the photos."""
        output = Path(job.output)
        begun = next((attempt.record for attempt in self.attempts if attempt.output == output), None)
        checks: dict[str, Callable[[], object]] = {
            "limits": lambda: require_within_limits(job),
            "output": lambda: check_output(job),
            "method": lambda: self.base and for_base(job, self.base),
            "init_lora": lambda: self.base and with_init_lora(job, self.base, begun),
        }
        found = {}
        for name, check in checks.items():
            try:
                check()
            except (UserError, OSError) as error:
                found[name] = str(error)
        return found

    def _describe(self, job: Job) -> None:
        about = job.model_dump(include={"model", "resolution", *POLICIES.where(lambda one: one.group is Group.MODEL)})
        about["pairs"] = job.has_pairs and [job.source_dropout]
        if about != self._described or not self.base:
            try:
                self.base, self.model_problem, self._described = describe(job), "", about
            except NbtrainError as error:
                self.base, self.model_problem = None, str(error)
