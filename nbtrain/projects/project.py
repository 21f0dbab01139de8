"""`Project`: everything that a form can do, without the form."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import NbtrainError, UserError, listing
from nbtrain.core.findings import Finding, Findings, Level
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location, tidy
from nbtrain.data.scan import OnProgress, ScannedPhoto
from nbtrain.data.training_set import Item
from nbtrain.projects import attempts, edits, upload_report, uploads
from nbtrain.projects.attempts import Attempt, Outlook
from nbtrain.projects.draft import ANSWERS, REQUIRED, UNNAMED_KINDS, UPLOADS, Draft
from nbtrain.projects.settings import Settings, as_stored
from nbtrain.projects.vanished_photos import VanishedPhotos, copied_places
from nbtrain.recipes.imported import Imported
from nbtrain.recipes.importing import import_recipe
from nbtrain.resolving.earlier_run import EarlierRun
from nbtrain.resolving.resolved import Resolved
from nbtrain.resolving.resolver import Resolver
from nbtrain.settings.job import Job
from nbtrain.settings.objectives.pairs import names_sources

NO_NAME = "Give your subject a name: a trigger word such as sks."
_MOST_FILES_NAMED = 4
_NOT_ABOUT_ONE_PHOTO = ("no_prompt", "folder_names_other_subject", "unknown_name")


@dataclass(frozen=True)
class _Worked:
    """What a draft comes to."""

    draft: Draft
    job: Job | None
    """None while a setting is wrong."""
    outlook: Outlook | None
    """While a setting is wrong, that of a job without it, so that the photos can still be shown."""
    refusals: tuple[Finding, ...] = ()


class Project:
    """A folder with a job's settings, its uploaded photos and its attempts."""

    def __init__(self, folder: str | os.PathLike[str], on_progress: OnProgress = lambda done, total: None) -> None:
        self.folder = Path(clean_location(folder)).absolute()
        self.photos = self.folder / UPLOADS
        self.settings = Settings(self.folder)
        self.attempts: list[Attempt] = []
        self.notes = Findings()
        """About photos that are gone, and for which an attempt's copy stands in."""
        self._resolver = Resolver(on_progress, makes_thumbnails=True)
        self._vanished = VanishedPhotos()
        self._worked: _Worked | None = None
        self._last_good_model = REQUIRED["model"]
        self._followed_reader: object = None

    @property
    def valid_job(self) -> Job | None:
        """The job, or None while a setting is wrong."""
        return self._work_out().job

    @property
    def resolved(self) -> Resolved | None:
        """What training would start from, or None while a setting is wrong."""
        if self._work_out().refusals:
            return None
        return self.shown

    @property
    def shown(self) -> Resolved | None:
        """What the grid shows, also while a setting is wrong."""
        outlook = self._work_out().outlook
        return outlook.resolved if outlook else None

    @property
    def pending(self) -> int:
        """The number of photos that have yet to be read."""
        return self.shown.data.pending if self.shown else 0

    @property
    def items(self) -> list[Item]:
        """All photos, the removed ones last."""
        shown = self.shown
        if not shown:
            return []
        return [*shown.data.items, *shown.data.excluded_items]

    @property
    def awaits_photos(self) -> bool:
        """Whether the job uses the project's own photo folder, and that is still empty."""
        return self._uses_uploads(self.settings.draft) and not any(self.photos.glob("[!.]*"))

    def look(self, seconds: float = math.inf) -> None:
        """Catch up with the disk: the settings, the model, the photos and the attempts.

        Photos that have not been read after `seconds` stay pending, for `read_on`.
        """
        with self.settings.lock:
            self._resolver.look_again()
            job = self.settings.validated.job
            if job:
                self.attempts = attempts.read_attempts(Path(job.output))
            self._note_trained_places()
            self.read_on(seconds)

    def read_on(self, seconds: float = math.inf, first: Collection[ScannedPhoto] = ()) -> None:
        """Read the photos in `first`, and then others that are pending, for up to `seconds`."""
        with self.settings.lock:
            self._resolver.scanner.decode_now(first)
            self._resolver.scanner.seconds_left = seconds
            self._worked = None
            shown = self.shown
            if not shown or not shown.data.is_whole:
                return
            photos = self._scanned_photos()
            is_new = not shown.data.pending and shown.data.reader is not self._followed_reader
            with suppress(OSError), self.settings.changing() as draft:
                if is_new:
                    self._followed_reader = shown.data.reader
                    edits.follow_the_pictures(draft, photos)
                edits.follow_the_name(draft, photos)

    def errors(self) -> list[Finding]:
        """Return all that has to be mended or answered before training."""
        resolved = self.resolved
        if not resolved:
            errors = list(self._work_out().refusals)
            if self.shown and not self.awaits_photos:
                errors += [error for error in self.shown.data.errors if error.code == "unusable_picture"]
            return errors
        if self.awaits_photos:
            return [error for error in resolved.about_settings if error.level is Level.ERROR]
        return resolved.errors

    def problems(self) -> dict[str, str]:
        """Return what stands in the way of training, by the setting or question that it is about."""
        errors = self.errors()
        if self._lacks_a_name():
            return {"name": NO_NAME}
        problems: dict[str, str] = {}
        about_files = []
        for error in errors:
            if error.code == "all_excluded":
                problems["images"] = "Every photo is removed. Put some back, or add others."
            elif error.answers or not error.file or error.code in _NOT_ABOUT_ONE_PHOTO:
                problems.setdefault(error.setting or "images", _sentence(error))
            else:
                about_files.append(_sentence(error))
        if about_files:
            problems.setdefault(
                "images", listing("These have to be mended or removed:", about_files, _MOST_FILES_NAMED)
            )
        return problems

    def questions(self) -> list[Finding]:
        """Return the first open question about each setting."""
        by_setting: dict[str, Finding] = {}
        for error in self.errors():
            if error.answers:
                by_setting.setdefault(error.setting, error)
        return list(by_setting.values())

    def unknown_names(self) -> list[Finding]:
        """Return an error for each name in `excluded` or `captions` that no photo has."""
        return [error for error in self.errors() if error.code == "unknown_name" and error.file]

    def unused_settings(self) -> dict[str, str]:
        """Return the settings that were given and that the method ignores, each with a sentence that says so."""
        resolved = self.resolved
        if not resolved:
            return {}
        return {one.setting: one.message for one in resolved.about_settings if one.code == "unused_setting"}

    def outlook(self) -> Outlook | None:
        """Return what training would do now, or None if it cannot begin."""
        if self.awaits_photos or self.pending or self.problems():
            return None
        return self._work_out().outlook

    def resolved_with(self, **changes: Any) -> Resolved | None:
        """Return what a new attempt would start from after these changes, or None if they would be refused."""
        job = self.valid_job
        with self.settings.lock, suppress(UserError):
            if job:
                changed = job.without("captions").replace(**changes).model_copy(update={"captions": job.captions})
                return self._resolver.resolve(changed, EarlierRun())
        return None

    def job(self) -> Job:
        """Return the job, with the attempt that it would train as its output.

        Raises `UserError` while a setting is wrong.
        """
        self.look()
        job = self.valid_job or self.settings.job
        outlook = self.outlook()
        if outlook:
            return job.replace(output=outlook.resolved.job.output)
        return job

    def begin(self) -> Job:
        """Return the job, and note in the project which attempt it trains."""
        job = self.job()
        if job.output != self.settings.job.output:
            self.update(output=job.output)
        return job

    def choose_attempt(self, output: Path) -> None:
        """Have the job train this one of its outlook's choices."""
        with self.settings.changing() as draft:
            draft.chosen_output = os.path.relpath(output, self.folder)

    def variation(self, changes: dict[str, Any], taken: Collection[Path]) -> Job:
        """Return the job with these changes, and an attempt of its own that is not `taken` as its output."""
        job = (self.valid_job or self.settings.job).replace(**changes).anchored(self.folder)
        with self.settings.lock:
            return job.replace(output=attempts.output_for_variation(job, self.attempts, self._resolver, taken))

    def update(self, **settings: Any) -> None:
        """Change settings. None goes back to the default."""
        if answers := settings.keys() & set(ANSWERS):
            raise UserError(f"{answers.pop()} is no setting of a job. Give it to JobForm, or type it in the form.")
        self.settings.apply(settings)

    def answer(self, question: str, value: str) -> None:
        """Change the kind, the name or the class."""
        self.settings.apply({question: value})

    def undo_since(self, before: Draft) -> Callable[[], None]:
        """Return what takes back the changes from `before` until now, and leaves later ones."""
        after = self.settings.draft

        def undo() -> None:
            with self.settings.changing() as draft:
                draft.revert(before, after)

        return undo

    def unknown_settings(self) -> list[str]:
        """Return the names, as typed into job.toml, that are no settings."""
        return [name for name in self.settings.draft.settings if name not in Job.model_fields]

    def settle(self, setting: str, value: str | bool) -> None:
        """Answer one of the job's `questions`."""
        if setting == "sources" and names_sources(value):
            self.answer("kind", "edit")  # as a subject, its prompt would become the instruction
        self.update(**{setting: value})

    def forget_unknown_names(self) -> None:
        """Take the names that no photo has out of `excluded` and `captions`."""
        unknown = {(error.setting, error.file) for error in self.unknown_names()}
        with self.settings.changing() as draft:
            captions = {file: text for file, text in draft.captions.items() if ("captions", file) not in unknown}
            draft.keep_edits(captions, [file for file in draft.excluded if ("excluded", file) not in unknown])

    def fit(self, changes: dict[str, Any]) -> None:
        """Change settings for as long as the model and the method stay."""
        with self.settings.changing() as draft:
            before = {name: draft.settings.get(name) for name in changes} | draft.fitted
            draft.fitted = {}
            draft.apply(as_stored(changes), self.folder)
            draft.fitted = before

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take over the settings of a job file."""
        file = Path(clean_location(path))
        # A relative path starts in the project, unless only the working directory has the file.
        if (self.folder / file).exists() or not file.exists():
            file = self.folder / file
        job = Job.load(file)
        with self.settings.changing() as draft:
            draft.adopt(job, self.folder)

    def take_recipe(self, source: str) -> tuple[Imported, Callable[[], None]]:
        """Take over another trainer's settings. Returns them, and what undoes that."""
        imported = import_recipe(source, folder=self.folder)
        before = self.settings.draft
        with self.settings.changing() as draft:
            imported = imported.keeping(draft.merged(), self.folder)
            draft.adopt(imported.job, self.folder)
            draft.keep_edits(draft.captions | before.captions, list(dict.fromkeys(before.excluded + draft.excluded)))
        return imported, self.undo_since(before)

    def edit_captions(self, captions: dict[str, str]) -> dict[str, str]:
        """Store edited captions, and return the edits that they replace.

        An empty caption goes back to the photo's own. Caption files are never touched.
        """
        refuse_tokens({"A caption": captions})
        photos = self._scanned_photos()
        with self.settings.changing() as draft:
            before = draft.captions
            draft.keep_edits({file: text for file, text in (before | captions).items() if text.strip()}, draft.excluded)
            draft.displaced = {file: text for file, text in draft.displaced.items() if file not in captions}
            edits.mark(draft, [photo for photo in photos if photo.name in captions])
        return {file: before.get(file, "") for file in captions}

    def replace_in_captions(self, change: Callable[[str], str], names: Collection[str]) -> dict[str, str]:
        """Change the captions of the photos with these names. Returns the edits before, for those that differ now."""
        changed = {}
        for item in self.items:
            if item.name not in names:
                continue
            new = "\n".join(tidy(line) for line in change(item.caption).splitlines())
            if new != item.caption:
                changed[item.name] = new
        return self.edit_captions(changed)

    def exclude(self, file: str, excluded: bool = True) -> None:
        """Leave a photo out of the job, or put it back. The file itself stays where it is."""
        photos = [photo for photo in self._scanned_photos() if photo.name == file]
        with self.settings.changing() as draft:
            its_names = {file, *(name for photo in photos for name in photo.names_to_exclude)}
            others = [name for name in draft.excluded if name not in its_names]
            if excluded:
                others.append(file)
            draft.keep_edits(draft.captions, others)
            draft.readmitted = [name for name in draft.readmitted if name != file]
            edits.mark(draft, photos)

    def receive(self, files: list[tuple[str, Path]], seconds: float = math.inf) -> str:
        """Store uploads, read them for up to `seconds`, and say what became of them."""
        with self.settings.changing() as draft:
            stored = uploads.store(files, self.photos, draft.uploaded_names, draft.expects_pairs)
            if "images" not in draft.merged():
                draft.apply({"images": None}, self.folder)
            if self._uses_uploads(draft):  # whoever uploads a photo again wants it used
                names = {file.relative_to(self.photos).as_posix() for file in set(stored.files) - stored.bystanders}
                draft.keep_edits(draft.captions, [name for name in draft.excluded if name not in names])
        self.look(seconds)
        said = upload_report.describe(stored, self.photos)
        if not self._uses_uploads(draft):
            said.append("The job still uses the photos that you named; empty Photos to use the uploads.")
        return " ".join(said)

    def _note_trained_places(self) -> None:
        known = self.settings.draft.trained_places
        new = [place for place in dict.fromkeys(copied_places(self.attempts)) if place not in known]
        if new:
            with suppress(OSError), self.settings.changing() as draft:
                draft.trained_places = [*known, *new]

    def _scanned_photos(self) -> list[ScannedPhoto]:
        return [item.scanned for item in self.items]

    def _uses_uploads(self, draft: Draft) -> bool:
        return self.folder / str(draft.merged().get("images")) == self.photos

    def _lacks_a_name(self) -> bool:
        resolved = self.resolved
        if not resolved or resolved.job.prompt or self.settings.draft.kind in UNNAMED_KINDS:
            return False
        return not any(item.chosen.texts for item in resolved.data.items)

    def _work_out(self) -> _Worked:
        """Resolve the draft, once. An edited caption makes a new draft, but needs no look at the disk."""
        with self.settings.lock:
            draft = self.settings.draft
            if self._worked is None or self._worked.draft is not draft:
                self._worked = self._resolve(draft)
            return self._worked

    def _resolve(self, draft: Draft) -> _Worked:
        """Leave out one wrong setting after another, so that the rest can still be shown."""
        validated = self.settings.validated
        refusals = list(validated.mistakes)
        chosen = None
        if draft.chosen_output:
            chosen = Path(os.path.abspath(self.folder / draft.chosen_output))
        job = validated.job
        valid_job = None if refusals else job
        while job:
            try:
                with_photos = self._with_kept_photos(job)
                outlook = attempts.outlook(with_photos, self.attempts, self._resolver, chosen)
            except UserError as error:
                found = error.as_findings("invalid_setting", "job")
            except (NbtrainError, OSError) as error:
                found = UserError(str(error)).as_findings("unreadable", "model")
            else:
                self._last_good_model = job.model
                if not refusals:
                    valid_job = with_photos
                return _Worked(draft, valid_job, outlook, tuple(refusals))
            refusals += found
            job = self._without(job, {finding.setting for finding in found})
        return _Worked(draft, valid_job, None, tuple(refusals))

    def _without(self, job: Job, names: set[str]) -> Job | None:
        """Return the job with these settings at their defaults, or None if that is no other job."""
        usual = REQUIRED | {"model": self._last_good_model}
        with suppress(UserError):
            other = job.replace(**{name: usual[name] for name in names & usual.keys()})
            other = other.without(*names - usual.keys()).anchored(self.folder)
            if other != job:
                return other
        return None

    def _with_kept_photos(self, job: Job) -> Job:
        self.notes = Findings()
        if self.awaits_photos:
            return job
        try:
            return self._vanished.replaced_in(job, self.attempts, self.settings.draft.trained_places, self.notes)
        except UserError as error:
            raise UserError.about("images", str(error)) from None


def _sentence(finding: Finding) -> str:
    if finding.file and not finding.message.endswith("?"):
        return str(finding).rstrip(".") + "."
    return str(finding)
