"""Write a tutorial that needs nothing from whoever opens it."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import digest, nearest_existing, numbered, read_json, write_text
from nbtrain.core.practice import has_practice_model
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location
from nbtrain.settings.job import Job
from nbtrain.sharing import access, first_cell, form_cell, origin, tutorials, wheel
from nbtrain.sharing.form_cell import Lesson
from nbtrain.sharing.tutorials import Cell, Notebook, Tutorial

_BADGE = "[![Open In Colab](https://colab.research.google.com/assets/colab-badge.svg)]({})"
_PROJECT = re.compile(r'(?<=nbtrain\.project\(")[^"]+')  # the name in nbtrain.project("my-subject")
_TUTORIAL_LINK = re.compile(r"\[([^\]]+)\]\((\w+)\.ipynb\)")  # [the quickstart](quickstart.ipynb)
_NOT_FOR_A_FOLDER = re.compile(r"^\W+|[^\w .-]")  # leading punctuation, and characters such as quotes
_MARK = "nbtrain_written"
_KAGGLE_BYTES = 1_000_000


@dataclass(frozen=True)
class Shared:
    """A notebook that has been written."""

    path: Path
    git_url: str | None
    """With the commit. None if the notebook carries the code."""
    left_out: dict[str, str]
    restricted: dict[str, str]
    """The Hub repos that it names and others may be unable to read, each with the reason."""

    def describe(self) -> str:
        """Return its size, how it installs nbtrain, and what it leaves out."""
        source = f"installs {self.git_url}" if self.git_url else "carries nbtrain in its first cells"
        lines = [f"{name}: {why}" for name, why in self.left_out.items()]
        size = self.path.stat().st_size
        heading = f"{self.path} ({size / 1e6:.2f} MB) {source}."
        if size > _KAGGLE_BYTES:
            heading += " That is too large for Kaggle."
        if lines:
            heading += " It leaves out:"
        return "\n".join([listing(heading, lines), *_access_warnings(self.restricted)])


def write_notebook(
    name: str,
    job: Job | str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    may_rename: bool = False,
) -> Shared:
    """Write the tutorial `name`, with the settings of `job` in its form.

    With `may_rename`, or without `output`, a file name that is taken gets a number.
    """
    tutorial = tutorials.named(name)
    teachers_job = None
    if isinstance(job, Job):
        teachers_job = job.anchored()
    elif job:
        teachers_job = form_cell.read_job(job, tutorial)
    path = _free_place(tutorial, output, may_rename or not output)

    # The notebook installs from git where others can reach that, and else carries a wheel.
    source = origin.reachable_origin()
    git_url = source.pinned if source else None
    carries = not (source and source.is_on_the_internet)
    if carries and tutorial.is_practice and not has_practice_model():
        raise UserError("This nbtrain came inside a notebook, without the practice model. Choose another tutorial.")

    lesson = None
    left_out = {}
    restricted = {}
    extras = set(tutorial.extras)
    needs_practice_model = tutorial.is_practice
    if teachers_job:
        lesson = form_cell.lesson_of(teachers_job, tutorial, tutorial.is_practice or not carries)
        left_out = lesson.left_out
        restricted = access.restricted_repos(lesson.settings)
        extras.update(lesson.extras)
        if lesson.settings["model"] == "practice":
            needs_practice_model = True

    notebook = tutorial.read()
    for cell in notebook["cells"]:
        cell["source"] = _adapted(cell, tutorial, lesson, path)
    carried = wheel.build(tutorial.is_practice) if carries else None
    _replace_install_cell(notebook, first_cell.exact(git_url, carried, sorted(extras), needs_practice_model))
    introduction = notebook["cells"][0]
    introduction["source"] += _badge(path, tutorial, source)
    for warning in _access_warnings(restricted):
        introduction["source"] += f"\n\n{warning}"
    _save(notebook, path)
    return Shared(path, git_url, left_out, restricted)


def _replace_install_cell(notebook: Notebook, sources: list[str]) -> None:
    """Put folded cells with this code in the place of the first code cell."""
    cells = notebook["cells"]
    place = next(index for index, cell in enumerate(cells) if cell["cell_type"] == "code")
    cells[place : place + 1] = [
        cells[place] | {"id": f"install-{number}", "source": source, "metadata": first_cell.FOLDED}
        for number, source in enumerate(sources, 1)
    ]


def _access_warnings(restricted: dict[str, str]) -> list[str]:
    return [
        f"The Hub repo `{repo}`, which this notebook uses, {reason}. Such a repo can be read only with access to it and"
        " a token, saved as a secret called `HF_TOKEN`."
        for repo, reason in restricted.items()
    ]


def _adapted(cell: Cell, tutorial: Tutorial, lesson: Lesson | None, path: Path) -> str:
    text = str(cell["source"])
    if cell["cell_type"] == "markdown":  # the other tutorials are not beside it
        return _TUTORIAL_LINK.sub(r"\1 (`!nbtrain notebook \2` writes it)", text)
    text = text.replace('", drive=False)', '")')  # a lesson may outlast the machine
    if lesson is None:
        return text
    # Each lesson has a project of its own, or it would inherit the settings of the one before.
    name = ""
    if not path.stem.startswith(tutorial.name):
        name = _NOT_FOR_A_FOLDER.sub("", path.stem).strip(" .")
    text = _PROJECT.sub(lambda usual: name or f"{usual[0]}-{lesson.mark}", text)
    if lesson.toy:
        text = text.replace("nbtrain.practice_job(project", f"nbtrain.practice_job(project, subject={lesson.toy}")
    text = text.replace("{job.prompt}", lesson.sample_subject)
    return tutorials.FORM_CALL.sub(lambda _: form_cell.form_call(lesson, tutorial), text)


def _badge(path: Path, tutorial: Tutorial, source: origin.Origin | None) -> str:
    published = source and source.colab_link(tutorial.name)
    if not (source and published):
        return ""
    if own := origin.colab_link_of(path):
        return f"\n\n{_BADGE.format(own)}"
    return (
        f"\n\n{_BADGE.format(published)} That opens the tutorial as it is published, with its own settings. Set"
        f" `GIT_URL` in its first cell to `{source.pinned}`."
    )


def _free_place(tutorial: Tutorial, output: str | os.PathLike[str] | None, may_rename: bool) -> Path:
    refuse_tokens({"output": output})
    path = Path(clean_location(output or ".")).absolute()
    if os.path.isdir(path) or os.fspath(output or "").endswith(("/", "\\")):
        path /= f"{tutorial.name}.ipynb"
    elif path.suffix != ".ipynb":
        path = path.with_name(f"{path.name}.ipynb")
    home = nearest_existing(path.parent)
    if not (os.path.isdir(home) and os.access(home, os.W_OK)):
        raise UserError(f"Cannot write {path}: {home} is not a writable folder. Choose another output.")
    free = next(filter(_can_be_replaced, numbered(path)))
    if free != path and not may_rename:
        raise UserError(
            f"{path} holds work that would be lost. Delete it, or choose another name, such as {free.name}.",
            code="would_overwrite_work",
        )
    return free


def _can_be_replaced(path: Path) -> bool:
    """Return whether the path is free, an empty file, or a notebook that is just as nbtrain wrote it."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if path.stat().st_size == 0:
            return path.is_file()
        stored = read_json(path)
        return bool(stored["metadata"][_MARK] == digest(stored["cells"]))
    return not os.path.lexists(path)


def _save(notebook: Notebook, path: Path) -> None:
    notebook["metadata"][_MARK] = digest(notebook["cells"])
    try:
        write_text(path, json.dumps(notebook, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another output.") from None
