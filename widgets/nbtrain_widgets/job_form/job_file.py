"""The form's fold for job files, and for the job as Python."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets

from nbtrain import Job, UserError
from nbtrain.core.text import clean_location
from nbtrain.projects.project import Project
from nbtrain_widgets import parts


class JobFileBox(widgets.VBox):
    """Loads and saves job files, and shows the job as Python."""

    def __init__(self, project: Project, load: Callable[[Path], None]) -> None:
        self.project = project
        self.load = load
        self.path = widgets.Text(placeholder="my-job.toml")
        self.note = widgets.HTML()
        self.code = widgets.HTML()
        buttons = [parts.button("Load", self._load, self.note), parts.button("Save", self._save, self.note)]
        super().__init__([parts.row(self.path, *buttons), self.note, self.code])

    def display(self, job: Job | None) -> None:
        """Show the job as Python, or nothing while a setting is wrong."""
        code = as_python(job) if job else ""
        self.code.value = f'<div style="font-family:monospace">{parts.text(code)}</div>'

    def _save(self) -> None:
        file = self._file()
        if file.suffix != ".toml":
            raise UserError("Give the file a name that ends in .toml.")
        self.project.job().save(file)
        self.note.value = parts.text(f"Saved {file}.", parts.GREEN)

    def _load(self) -> None:
        self.load(self._file())
        self.note.value = parts.text(f"Loaded {self.path.value}.", parts.GREEN)

    def _file(self) -> Path:
        parts.wipe_tokens(self.path)
        if not self.path.value.strip():
            raise UserError("Type the file's name in the box first.")
        return self.project.folder / clean_location(self.path.value)


def as_python(job: Job) -> str:
    """Return code that trains the job without the form."""
    lines = [f"    {name}={value!r}," for name, value in job.given().items()]
    return "\n".join(["job = nbtrain.Job(", *lines, ")", "run = nbtrain.train(job)"])
