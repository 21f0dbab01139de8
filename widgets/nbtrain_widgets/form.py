"""`JobForm`: a job, filled in on screen."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from nbtrain import Job, NbtrainError, UserError
from nbtrain.core import hosts
from nbtrain.core.families.catalog import PRESETS
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location
from nbtrain_widgets import parts
from nbtrain_widgets.draft import KINDS, Draft, as_python
from nbtrain_widgets.fields import GROUPS, Field, Labelled
from nbtrain_widgets.memory import MemoryBar
from nbtrain_widgets.photos import PhotoGrid
from nbtrain_widgets.uploads import store_uploads


class NotReady(UserError):
    """Ends Run All under the form, with a sentence and no traceback."""


class JobForm(widgets.VBox):
    """`form.job` is the job. The form saves itself in `folder`, and what is saved there overrules the arguments.

    `kind` is "subject", "style" or "captioned". `name` is the trigger word, and `category` the subject's class.
    Any `Job` setting can be given as a starting value.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = ".",
        *,
        kind: str = "subject",
        name: str = "sks",
        category: str = "",
        **settings: Any,
    ) -> None:
        refuse_tokens({"kind": kind, "name": name, "category": category, **settings})
        if kind not in KINDS:
            raise UserError(f"kind is {kind!r}. Choose one of {', '.join(KINDS)}.")
        self.folder = Path(clean_location(folder)).absolute()
        hosts.require_mounted(self.folder)
        typed = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}
        self.draft = Draft(kind, name, category, typed).restored(self.folder)
        self._is_displaying = False
        self.fields: dict[str, Field] = {}
        self.status, self.code = widgets.HTML(), widgets.HTML()
        self.grid, self.memory = (
            PhotoGrid(self._edit_caption),
            MemoryBar(self._refresh, lambda changes: self.update(**changes)),
        )
        self.questions = self._first_screen()
        self.folds = {title: parts.Fold(title, partial(self._build_fields, names)) for title, names in GROUPS.items()}
        files = parts.Fold("Job file and Python", self._build_files)
        first = list(self.questions.values())
        super().__init__(
            [*first, self.status, self.grid, self.memory, *self.folds.values(), files], layout={"max_width": "960px"}
        )
        self._refresh()

    @property
    def job(self) -> Job:
        """Raises `UserError` while a field is wrong."""
        return self.draft.job(self.folder)

    def ready_job(self) -> Job:
        """The job, once it has photos that can be read. Until then this ends Run All with a note on what to do."""
        self._refresh(reread=True)
        if self._awaits_photos():
            raise NotReady("Add your photos in the form above, then run all cells again.")
        if problem := self._problem or self.grid.problem:
            raise NotReady(f"{problem}\nMend that in the form above, then run all cells again.")
        self.draft.save(self.folder)
        return self.job

    def update(self, **settings: Any) -> None:
        """Change settings as if they had been typed. None goes back to the default."""
        if self._refuses(settings):
            return
        self.draft.settings = {
            name: value for name, value in (self.draft.settings | settings).items() if value is not None
        }
        self._save_and_refresh()

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take over a job file's settings."""
        self.draft.adopt(Job.load(path))
        self._save_and_refresh()

    def receive(self, files: dict[str, bytes]) -> None:
        """Add uploaded photos, captions or zips to the project's own photo folder."""
        try:
            stored = store_uploads(files, self.folder)
        except (NbtrainError, OSError) as error:
            self.questions["images"].complain(str(error))
            return
        self.draft.settings.pop("images", None)
        self._save_and_refresh(reread=True)
        self.status.value += parts.text(
            f"Received {len(stored)} file(s), {sum(map(len, files.values())) / 1e6:.2f} MB.", parts.GREEN
        )

    def _first_screen(self) -> dict[str, Labelled]:
        def typed(**options: Any) -> Any:
            return widgets.Text(continuous_update=False, **options)

        presets = widgets.Dropdown(
            options=[("presets", ""), *((name, name) for name in PRESETS)], value="", layout={"width": "110px"}
        )

        def choose_preset(change: dict[str, Any]) -> None:
            if change["new"]:
                presets.value = ""
                self.update(model=change["new"])

        presets.observe(choose_preset, "value")
        kinds = widgets.Dropdown(options=[(label, kind) for kind, label in KINDS.items()])
        questions = {
            "kind": Labelled("What to teach", kinds, ""),
            "images": Labelled(
                "Photos",
                typed(placeholder="upload, or type a path"),
                "Upload photos or a zip, or give a folder, a zip or a Hub data set. Drive is under"
                " /content/drive/MyDrive.",
                parts.Upload("Upload", self.receive),
            ),
            "name": Labelled(
                "Name", typed(), "The trigger word. Choose one that means nothing yet, such as sks or zwx."
            ),
            "category": Labelled(
                "Class",
                typed(placeholder="dog"),
                "What your subject is, in a word. It keeps the model from turning every dog into yours.",
            ),
            "model": Labelled(
                "Base model",
                typed(placeholder="sd15"),
                "A preset, a Hub id, a diffusers folder or a .safetensors file.",
                presets,
            ),
        }
        for name, question in questions.items():
            question.control.observe(lambda change, name=name: self._answer(name, change["new"]), "value")
            question.add_class(f"nbtrain-{name}")
        return questions

    def _build_fields(self, names: tuple[str, ...]) -> list[Field]:
        self.fields |= {name: Field(name, self._answer) for name in names}
        self._refresh()
        return [self.fields[name].add_class(f"nbtrain-{name}") for name in names]

    def _build_files(self) -> list[Any]:
        path, note = widgets.Text(placeholder="my-job.toml"), widgets.HTML()

        def save() -> None:
            parts.wipe_tokens(path)
            if Path(clean_location(path.value)).suffix != ".toml":
                raise UserError("Give the file a name that ends in .toml.")
            self.job.save(path.value)
            note.value = parts.text(f"Saved {path.value}.", parts.GREEN)

        def load() -> None:
            parts.wipe_tokens(path)
            self.load(path.value)
            note.value = parts.text(f"Loaded {path.value}.", parts.GREEN)

        return [parts.row(path, parts.button("Load", load, note), parts.button("Save", save, note)), note, self.code]

    def _answer(self, name: str, value: Any) -> None:
        if self._is_displaying or self._refuses({name: value}):
            return
        if name in ("kind", "name", "category"):
            setattr(self.draft, name, value)
            # A new answer is meant to change the prompts, even those of a loaded job.
            self.update(prompt=None, class_prompt=None)
        else:
            self.update(**{name: None if value == "" else value})

    def _refuses(self, settings: dict[str, Any]) -> bool:
        """A token is wiped from its control, and never reaches the draft."""
        try:
            refuse_tokens(settings)
        except UserError as error:
            self._refresh(reread="captions" in settings)
            self.status.value += parts.text(str(error), parts.RED)
            return True
        return False

    def _edit_caption(self, file: str, caption: str) -> None:
        # The edit is kept in the job, so the user's own files stay as they are.
        captions = {
            name: text
            for name, text in (self.draft.settings.get("captions", {}) | {file: caption}).items()
            if text.strip()
        }
        self.update(captions=captions or None)

    def _save_and_refresh(self, reread: bool = False) -> None:
        self._refresh(reread)
        try:
            self.draft.save(self.folder)
        except OSError as error:
            self.status.value += parts.text(f"The form could not be saved in {self.folder}: {error}", parts.RED)

    def _awaits_photos(self) -> bool:
        return self.draft.merged().get("images") == "./photos" and not any(self.folder.glob("photos/*"))

    def _refresh(self, reread: bool = False) -> None:
        job, self._problem = None, ""
        try:
            job = self.job
        except UserError as error:
            self._problem = str(error)
        complaints = self._sort_complaints(self._problem)
        if job and self._awaits_photos():
            self.grid.clear()
        elif job:
            self.grid.display(job, force=reread)
        try:
            self.memory.display(job, self.grid.count)
        except NbtrainError as error:
            complaints["model"] = self._problem = str(error)
        complaints.setdefault("images", self.grid.problem if self.grid.problem != self._problem else "")
        with self._displaying():
            self._display(job, complaints)

    def _sort_complaints(self, problem: str) -> dict[str, str]:
        """By the field that each line names; lines whose field is folded away also go under the first screen."""
        lines = [line.strip() for line in problem.splitlines() if not line.endswith("problems:")]
        complaints = {re.split(r"\W", line)[0]: line for line in lines}
        self.status.value = parts.text(
            "\n".join(line for name, line in complaints.items() if name not in self.questions), parts.RED
        )
        return complaints

    def _display(self, job: Job | None, complaints: dict[str, str]) -> None:
        draft = self.draft
        answers = {"kind": draft.kind, "name": draft.name, "category": draft.category}
        for name, question in self.questions.items():
            question.control.value = answers.get(name, draft.settings.get(name, ""))
            question.complain(complaints.get(name, ""))
        parts.show(self.questions["name"], draft.kind != "captioned")
        parts.show(self.questions["category"], draft.kind == "subject")
        for name, field in self.fields.items():
            field.display(draft.settings.get(name), getattr(job, name, None))
            field.complain(complaints.get(name, ""))
        self.code.value = f'<div style="font-family:monospace">{parts.text(as_python(job))}</div>' if job else ""

    @contextmanager
    def _displaying(self) -> Iterator[None]:
        """Controls that are set from the draft must not write back to it."""
        self._is_displaying = True
        try:
            yield
        finally:
            self._is_displaying = False
