"""`JobForm`: a job, filled in on screen."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from nbtrain import Job, NbtrainError, UserError
from nbtrain.core import hosts
from nbtrain.core.families.catalog import PRESETS
from nbtrain.core.job import POLICIES
from nbtrain.core.text import clean_location
from nbtrain.projects.draft import ANSWERS, KINDS, UNNAMED_KINDS, UNSET, Draft
from nbtrain.projects.project import Project
from nbtrain_widgets import parts
from nbtrain_widgets.answers import Answers
from nbtrain_widgets.fields import GROUPS, Field, Labelled
from nbtrain_widgets.memory import MemoryBar, short_duration
from nbtrain_widgets.pair_questions import PairQuestions
from nbtrain_widgets.paste import PasteBox
from nbtrain_widgets.photos import PhotoManager
from nbtrain_widgets.recipe_switch import RecipeSwitch
from nbtrain_widgets.share import Share


class NotReady(UserError):
    """Ends Run All under the form, with a sentence and no traceback."""


class _Unsaid(str):
    """A default that can be told from the same word in a cell."""


_SUBJECT, _SKS, _NO_CLASS = _Unsaid("subject"), _Unsaid("sks"), _Unsaid("")
_forms: weakref.WeakValueDictionary[Path, JobForm] = weakref.WeakValueDictionary()


class JobForm(widgets.VBox):
    """A view of the project in `folder`. `form.job` is its job.

    `kind` is "subject", "character", "style", "captioned", "edit" or "restore". `name` is the trigger word, and
    `category` the subject's class.
    Any `Job` setting can be given too.
    The latest change wins, whether made here, on screen or in job.toml.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = ".",
        *,
        kind: str = _SUBJECT,
        name: str = _SKS,
        category: str = _NO_CLASS,
        **settings: Any,
    ) -> None:
        self.status, self.code, self.outlook = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.project = Project(folder, self._on_photo)
        self.folder = self.project.folder
        arguments = {"kind": kind, "name": name, "category": category, **settings}
        with suppress(OSError):  # the first change on screen says so
            self.project.settings.take_arguments(
                {
                    key: value
                    for key, value in arguments.items()
                    if not (isinstance(value, _Unsaid) or (key in ANSWERS and value is None))
                }
            )
        self._is_displaying, self._plan_problem = False, ""
        self._planned: object = None
        self._durations: dict[str, str] = {}
        self.fields: dict[str, Field] = {}
        self.grid = PhotoManager(self.project, self._refresh)
        self.memory = MemoryBar(self._refresh, lambda changes: self._change(self.project.fit, changes))
        self.switch = RecipeSwitch(partial(self._answer, "recipe"), self.update)
        self.questions = self._first_screen()
        self.folds = {title: parts.Fold(title, partial(self._build_fields, names)) for title, names in GROUPS.items()}
        self.files = parts.Fold("Job file and Python", self._build_files)
        self.sharing = parts.Fold("Share as a notebook", lambda: [Share(self.project)])
        self.recipe = parts.Fold("Import a recipe", lambda: [PasteBox(self.project, self._refresh)])
        self.answers = Answers(self._settle)
        self.forget = parts.button(
            "Take out the names that no photo has", partial(self._change, self.project.forget_unknown_names)
        )
        self.forget.layout.align_self = "flex-start"
        self.pair_questions = PairQuestions(self._answer)
        *about_the_subject, model = self.questions.values()
        first = [
            *about_the_subject,
            self.pair_questions,
            model,
            self.status,
            self.forget,
            self.answers,
            self.grid,
            self.switch,
            self.memory,
            self.outlook,
        ]
        super().__init__(
            [*first, *self.folds.values(), self.recipe, self.sharing, self.files], layout={"max_width": "960px"}
        )
        self.add_class("nbtrain-form")
        self._refresh()
        _forms[self.folder] = self
        hosts.after_each_cell(_refresh_all)

    @property
    def draft(self) -> Draft:
        return self.project.settings.draft

    @property
    def job(self) -> Job:
        """Raises `UserError` while a field is wrong."""
        return self.project.job()

    def ready_job(self) -> Job:
        """The job, once it has photos that can be read. Until then this ends Run All with a note on what to do."""
        self._refresh()
        problems = self._problems()
        problem = "\n".join(problems.values())
        if self.project.awaits_photos or problem:
            self.grid.rich.calls += 1
        if self.project.awaits_photos:
            raise NotReady("Add your photos in the form above, then run all cells again.")
        if problem:
            are_questions = problems.keys() <= {question.setting for question in self.project.questions()}
            verb = "Answer" if are_questions else "Mend"
            raise NotReady(f"{problem}\n{verb} that in the form above, then run all cells again.")
        return self.project.begin()

    def update(self, **settings: Any) -> None:
        """Change settings as if they had been typed. None goes back to the default."""
        self._change(self.project.update, **settings)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take over a job file's settings."""
        self.project.load(path)
        self._refresh()

    def receive(self, files: dict[str, bytes]) -> None:
        """Add uploaded photos, captions or zips to the project's own photo folder."""
        self.grid.receive(files)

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
                typed(placeholder="the uploads, below"),
                "Upload them below, or give a folder, a zip or a Hub data set. Relative paths start in the project.",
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
                "A preset, a Hub id, a Civitai link, a diffusers folder or a .safetensors file.",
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
            file = self.folder / clean_location(path.value)
            self.job.save(file)
            note.value = parts.text(f"Saved {file}.", parts.GREEN)

        def load() -> None:
            parts.wipe_tokens(path)
            self.load(self.folder / clean_location(path.value))
            note.value = parts.text(f"Loaded {path.value}.", parts.GREEN)

        self._refresh(False)
        return [parts.row(path, parts.button("Load", load, note), parts.button("Save", save, note)), note, self.code]

    def _answer(self, name: str, value: Any) -> None:
        if self._is_displaying:
            return
        if name in ANSWERS:
            self._change(self.project.answer, name, value)
        else:
            self.update(**{name: None if value == "" else value})

    def _settle(self, setting: str, value: str | bool) -> None:
        """Answer a question. That then vanishes, so say where the answer can be changed."""
        self._change(self.project.settle, setting, value)
        fold = POLICIES[setting].group.value
        note = f'{setting} is set to {json.dumps(value, ensure_ascii=False)}. You can change that under "{fold}".'
        self.status.value += parts.text(note, parts.GREEN)

    def _change(self, change: Callable[..., None], /, *arguments: Any, **settings: Any) -> None:
        """What is refused, such as a token, is wiped from its control by showing the project again."""
        refusal = self.project.settings.note = ""
        self.grid.pages.say("")  # its Undo might now bring back an old name
        try:
            change(*arguments, **settings)
        except UserError as error:
            refusal = str(error)
        except OSError as error:
            refusal = f"The form could not be saved in {self.folder}: {error}"
        self._refresh()
        self.status.value += parts.text(refusal, parts.RED) + parts.text(self.project.settings.note, parts.AMBER)

    def _on_photo(self, done: int, total: int) -> None:
        if total >= 25 and done % 25 == 0:
            self.status.value = parts.text(f"Reading the photos: {done} of {total}", parts.GREY)

    def _problems(self) -> dict[str, str]:
        return ({"model": self._plan_problem} if self._plan_problem else {}) | self.project.problems()

    def _refresh(self, everything: bool = True) -> None:
        """An edit of a caption leaves the disk and the plan alone."""
        project = self.project
        with project.settings.lock:
            try:
                self.draft  # noqa: B018
            except UserError as error:  # form.json is damaged, or Drive has been unmounted
                self.status.value = parts.text(str(error), parts.RED)
                return
            if everything:
                project.look()
                self.grid.pages.show()
                self._plan()
            self.grid.display()
            outlook = project.outlook()
            self.outlook.value = f"<b>{parts.text(outlook.text)}</b>" if outlook else ""
            with self._displaying():
                self._display(project.valid_job, self._problems())

    def _plan(self) -> None:
        project = self.project
        resolved = project.resolved
        question = (
            resolved and (resolved.job, resolved.data.reader),
            self.memory.card.value,
            [attempt.step for attempt in project.attempts],
        )
        if question == self._planned and not self._plan_problem:
            return
        self._planned = question
        self._plan_problem = ""
        self._durations = {}
        self.memory.display(None, 0)
        if not resolved:
            return
        try:
            plan = self.memory.plan(resolved)
        except NbtrainError as error:
            self._plan_problem = str(error)
            return
        self.memory.display(plan, len(resolved.data.photos))
        self._durations[resolved.job.recipe] = short_duration(plan)
        other_recipe = "classic" if resolved.job.recipe == "fast" else "fast"
        if resolved.job.training_method.has_frozen_base and (other := project.resolved_with(recipe=other_recipe)):
            with suppress(NbtrainError):
                self._durations[other_recipe] = short_duration(self.memory.plan(other))

    def _display(self, job: Job | None, problems: dict[str, str]) -> None:
        draft = self.draft
        typed = {name: value for name, value in draft.settings.items() if value != UNSET or name == "quantize"}
        questions = self.project.questions()
        asked = {question.setting for question in questions}
        unused = self.project.unused_settings()
        # Those whose field is folded away also go under the first screen.
        mistakes = [text for name, text in problems.items() if name not in self.questions and name not in asked]
        self.status.value = parts.text("\n".join(mistakes), parts.RED)
        self.answers.display(questions)
        parts.show(self.forget, self.project.unknown_names())
        for name, question in self.questions.items():
            question.display((typed | draft.answers()).get(name, ""))
            question.complain(problems.get(name, ""))
        parts.show(self.questions["name"], draft.kind not in UNNAMED_KINDS)
        self.pair_questions.display(draft.kind, typed)
        parts.show(
            self.questions["category"],
            draft.kind == "subject" or (draft.answers()["category"] and "class_prompt" in typed),
        )
        resolved = self.project.resolved
        self.switch.display(resolved, draft.settings, self._durations)
        settled = resolved.job if resolved else job
        for name, field in self.fields.items():
            field.display_setting(typed.get(name), getattr(settled, name, None))
            field.complain(problems.get(name, ""), unused.get(name, ""))
        code = as_python(job) if job and (self.files.is_open or self.files.body.children) else ""
        self.code.value = f'<div style="font-family:monospace">{parts.text(code)}</div>'

    @contextmanager
    def _displaying(self) -> Iterator[None]:
        """Controls that are set from the draft must not write back to it."""
        self._is_displaying = True
        try:
            yield
        finally:
            self._is_displaying = False


def as_python(job: Job) -> str:
    lines = [f"    {name}={value!r}," for name, value in job.given().items()]
    return "\n".join(["job = nbtrain.Job(", *lines, ")", "run = nbtrain.train(job)"])


def _refresh_all(*_: object) -> None:
    for form in list(_forms.values()):
        with suppress(NbtrainError, OSError):  # its next use says what is wrong
            form._refresh()
