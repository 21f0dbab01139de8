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
from nbtrain.projects import variations
from nbtrain.projects.draft import ANSWERS, UNNAMED_KINDS, UNSET, Draft
from nbtrain.projects.project import Project
from nbtrain.settings.job import POLICIES
from nbtrain_widgets import parts
from nbtrain_widgets.bridge import ControlsScript
from nbtrain_widgets.job_form import first_screen
from nbtrain_widgets.job_form.answers import Answers
from nbtrain_widgets.job_form.attempt_choice import AttemptChoice
from nbtrain_widgets.job_form.fields import GROUPS, Field
from nbtrain_widgets.job_form.job_file import JobFileBox
from nbtrain_widgets.job_form.memory import MemoryBar, short_duration
from nbtrain_widgets.job_form.mistakes import Mistakes
from nbtrain_widgets.job_form.pair_questions import PairQuestions
from nbtrain_widgets.job_form.paste import PasteBox
from nbtrain_widgets.job_form.photos import READING_SECONDS, PhotoManager
from nbtrain_widgets.job_form.queue_box import QueueBox
from nbtrain_widgets.job_form.recipe_switch import RecipeSwitch
from nbtrain_widgets.job_form.share import Share
from nbtrain_widgets.job_form.time_limit import TimeLimit


class NotReady(UserError):
    """Ends Run All under the form, with a sentence and no traceback."""


class _Unsaid(str):
    """A default that can be told from the same word in a cell."""


_SUBJECT = _Unsaid("subject")
_SKS = _Unsaid("sks")
_NO_CLASS = _Unsaid("")
_forms: weakref.WeakValueDictionary[Path, JobForm] = weakref.WeakValueDictionary()


class JobForm(widgets.VBox):
    """A form for the project in `folder`. `form.job` is its job.

    `kind` is "subject", "character", "style", "captioned", "edit" or "restore". `name` is the trigger word, and
    `category` is the subject's class. Any `Job` setting can be given too. The latest change wins, whether it is made
    in these arguments, on screen or in job.toml.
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
        self.status = widgets.HTML()
        self.project = Project(folder, self._on_photo)
        self.folder = self.project.folder
        arguments = {"kind": kind, "name": name, "category": category, **settings}
        said = {key: value for key, value in arguments.items() if _is_said(key, value)}
        with suppress(OSError):  # the first change on screen says so
            self.project.settings.take_arguments(said)
        self._is_displaying = False
        self._shows_progress = False
        self._plan_problem = ""
        self._planned: object = None
        self._durations: dict[str, str] = {}
        super().__init__([*self._build_first_screen(), *self._build_folds()], layout={"max_width": "960px"})
        self.add_class("nbtrain-form")
        self._refresh()
        _forms[self.folder] = self
        hosts.after_each_cell(refresh_forms)

    @property
    def draft(self) -> Draft:
        """The project's saved answers and settings."""
        return self.project.settings.draft

    @property
    def job(self) -> Job:
        """The job as the form shows it. Raises `UserError` while a field is wrong."""
        with self._showing_progress():
            return self.project.job()

    def ready_job(self) -> Job:
        """Return the job, once it has photos that can be read. Until then, end Run All with a note on what to do."""
        with self._showing_progress():
            self.project.look()
        self._refresh()
        problems = self._problems()
        problem = "\n".join(problems.values())
        if self.project.awaits_photos or problem:
            self.grid.calls += 1
            self.grid.display()
        if self.project.awaits_photos:
            raise NotReady("Add your photos in the form above, then run all cells again.")
        if problem:
            are_questions = problems.keys() <= {question.setting for question in self.project.questions()}
            verb = "Answer" if are_questions else "Mend"
            raise NotReady(f"{problem}\n{verb} that in the form above, then run all cells again.")
        return self.project.begin()

    def queued_jobs(self) -> list[Job]:
        """Return a job for each variation in the queue, for `nbtrain.train_all`."""
        jobs, left_out = variations.jobs(self.project, self.ready_job())
        for sentence in left_out:
            print(sentence)
        return jobs

    def update(self, **settings: Any) -> None:
        """Change settings as if they had been typed. None goes back to the default."""
        self._change(partial(self.project.update, **settings))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take over a job file's settings."""
        self.project.load(path)
        self._refresh()

    def receive(self, files: dict[str, bytes]) -> None:
        """Add uploaded photos, captions or zips to the project's own photo folder."""
        try:
            self.grid.receiver.receive(files)
        except (NbtrainError, OSError) as error:
            self.grid.pages.say(str(error), is_error=True)
            self.grid.display()

    def _build_first_screen(self) -> list[widgets.Widget]:
        self.questions = first_screen.questions(self._answer)
        self.pair_questions = PairQuestions(self._answer)
        self.mistakes = Mistakes(self.project, self._change)
        self.answers = Answers(self._settle)
        self.grid = PhotoManager(self.project, self._refresh, self._redisplay)
        self.switch = RecipeSwitch(partial(self._answer, "recipe"), self.update)
        self.time_limit = TimeLimit(partial(self._answer, "minutes"), self._fit)
        self.memory = MemoryBar(self._redisplay, self._fit)
        self.outlook = AttemptChoice(self._choose_attempt)
        *about_the_subject, model = self.questions.values()
        return [
            *about_the_subject,
            self.pair_questions,
            model,
            self.status,
            self.mistakes,
            self.answers,
            self.grid,
            self.switch,
            self.time_limit,
            self.memory,
            self.outlook,
            ControlsScript(),
        ]

    def _build_folds(self) -> list[parts.Fold]:
        self.fields: dict[str, Field] = {}
        self.folds = {title: parts.Fold(title, partial(self._build_fields, names)) for title, names in GROUPS.items()}
        self.queue_box = QueueBox(self.project)
        self.queue = parts.Fold("Queue variations", lambda: [self.queue_box])
        self.recipe = parts.Fold("Import a recipe", lambda: [PasteBox(self.project, self._refresh)])
        self.sharing = parts.Fold("Share as a notebook", lambda: [Share(self.project)])
        self.job_file_box: JobFileBox | None = None
        self.files = parts.Fold("Job file and Python", self._build_job_file_box)
        return [*self.folds.values(), self.queue, self.recipe, self.sharing, self.files]

    def _build_fields(self, names: tuple[str, ...]) -> list[Field]:
        self.fields |= {name: Field(name, self._answer) for name in names}
        self._redisplay()
        return [self.fields[name].add_class(f"nbtrain-{name}") for name in names]

    def _build_job_file_box(self) -> list[JobFileBox]:
        self.job_file_box = JobFileBox(self.project, self.load)
        self._redisplay()
        return [self.job_file_box]

    def _answer(self, name: str, value: Any) -> None:
        if self._is_displaying:
            return
        if name == "name":
            self._change(partial(self.grid.pages.rename, value))
        elif name in ANSWERS:
            self._change(partial(self.project.answer, name, value))
        else:
            self.update(**{name: None if value == "" else value})

    def _fit(self, changes: dict[str, Any]) -> None:
        self._change(partial(self.project.fit, changes))

    def _choose_attempt(self, output: str) -> None:
        if not self._is_displaying:
            self._change(partial(self.project.choose_attempt, Path(output)))

    def _settle(self, setting: str, value: str | bool) -> None:
        """Answer a question. That then vanishes, so say where the answer can be changed."""
        self._change(partial(self.project.settle, setting, value))
        fold = POLICIES[setting].group.value
        note = f'{setting} is set to {json.dumps(value, ensure_ascii=False)}. You can change that under "{fold}".'
        self.status.value += parts.text(note, parts.GREEN)

    def _change(self, change: Callable[[], object]) -> None:
        """Make a change, and show the project again. That wipes what was refused, such as a token, from its control."""
        refusal = ""
        self.grid.pages.say("")  # its Undo might now bring back an old name
        try:
            change()
        except UserError as error:
            refusal = str(error)
        except OSError as error:
            refusal = f"The form could not be saved in {self.folder}: {error}"
        self._refresh()
        self.status.value += parts.text(refusal, parts.RED)

    @contextmanager
    def _showing_progress(self) -> Iterator[None]:
        """A cell that waits for all photos counts them above the grid."""
        self._shows_progress = True
        try:
            yield
        finally:
            self._shows_progress = False

    def _on_photo(self, done: int, total: int) -> None:
        if self._shows_progress and done % 25 == 0:
            self.status.value = parts.text(f"Reading the photos: {done} of {total}", parts.GREY)

    def _problems(self) -> dict[str, str]:
        problems = {}
        if self._plan_problem:
            problems["model"] = self._plan_problem
        return problems | self.project.problems()

    def _refresh(self) -> None:
        """Look at the disk, and show what is there."""
        with self.project.settings.lock:
            if self._can_read():
                self.project.look(READING_SECONDS)
                self.grid.pages.show()
                self._redisplay()

    def _redisplay(self) -> None:
        with self.project.settings.lock:
            if not self._can_read():
                return
            self.grid.display()
            self._plan()
            with self._displaying():
                self._display(self._problems())

    def _can_read(self) -> bool:
        try:
            self.draft  # noqa: B018
        except UserError as error:  # form.json is damaged, or Drive has been unmounted
            self.status.value = parts.text(str(error), parts.RED)
            return False
        return True

    def _plan(self) -> None:
        """Plan again, if something has changed that the plan depends on."""
        project = self.project
        resolved = None if project.pending else project.resolved
        question = (
            resolved and (resolved.job.model_copy(update={"captions": {}}), resolved.time_budget, resolved.data.reader),
            self.memory.card.value,
            [attempt.step for attempt in project.attempts],
        )
        if question == self._planned and not self._plan_problem:
            return
        self._planned = question
        self._plan_problem = ""
        self._durations = {}
        self.memory.display(None, 0)
        self.time_limit.display_plan(None)
        if not resolved:
            return
        try:
            plan = self.memory.plan(resolved)
        except NbtrainError as error:
            self._plan_problem = str(error)
            return
        self.memory.display(plan, len(resolved.data.photos))
        self.time_limit.display_plan(plan)
        self._durations[resolved.job.recipe] = short_duration(plan)
        other_recipe = "classic" if resolved.job.recipe == "fast" else "fast"
        if resolved.job.training_method.has_frozen_base and (other := project.resolved_with(recipe=other_recipe)):
            with suppress(NbtrainError):
                self._durations[other_recipe] = short_duration(self.memory.plan(other))

    def _display(self, problems: dict[str, str]) -> None:
        draft = self.draft
        typed = {name: value for name, value in draft.settings.items() if value != UNSET or name == "quantize"}
        questions = self.project.questions()
        asked = {question.setting for question in questions}
        unused = self.project.unused_settings()
        self.status.value = ""
        # Those whose field is folded away also go under the first screen.
        mistakes = [text for name, text in problems.items() if name not in self.questions and name not in asked]
        self.mistakes.display(mistakes)
        self.answers.display(questions)
        for name, question in self.questions.items():
            question.display((typed | draft.answers()).get(name, ""))
            question.complain(problems.get(name, ""))
        parts.show(self.questions["name"], draft.kind not in UNNAMED_KINDS)
        self.pair_questions.display(draft.kind, typed)
        parts.show(
            self.questions["category"],
            draft.kind == "subject" or (draft.answers()["category"] and "class_prompt" in typed),
        )
        self.switch.display(self.project.shown, draft.settings, self._durations)
        self.outlook.display(self.project.outlook())
        self.queue_box.display()
        # While one setting is wrong, the others still show their defaults.
        shown = self.project.shown
        settled = shown.job if shown else self.project.settings.validated.job
        given = self.project.settings.validated.job
        self.time_limit.display(given.minutes if given else None)
        for name, field in self.fields.items():
            field.display_setting(typed.get(name), getattr(settled, name, None))
            field.complain(problems.get(name, ""), unused.get(name, ""))
        if self.job_file_box:
            self.job_file_box.display(self.project.valid_job)

    @contextmanager
    def _displaying(self) -> Iterator[None]:
        """Controls that are set from the draft must not write back to it."""
        self._is_displaying = True
        try:
            yield
        finally:
            self._is_displaying = False


def _is_said(key: str, value: object) -> bool:
    """Return whether the cell itself has given this argument."""
    if key in ANSWERS and value is None:
        return False
    return not isinstance(value, _Unsaid)


def refresh_forms(*_: object) -> None:
    """Have every form show what is on the disk now."""
    for form in list(_forms.values()):
        with suppress(NbtrainError, OSError):  # its next use says what is wrong
            form._refresh()
