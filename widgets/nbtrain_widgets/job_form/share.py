"""The form's button that writes a notebook for others."""

from __future__ import annotations

import ipywidgets as widgets

from nbtrain.projects.project import Project
from nbtrain.sharing import tutorials
from nbtrain.sharing.notebook import write_notebook
from nbtrain_widgets import parts
from nbtrain_widgets.panels import saving

_ABOUT = (
    "A tutorial whose form starts with these settings, and which installs nbtrain by itself. Your photos, captions,"
    " paths and tokens stay out of it."
)


class Share(widgets.VBox):
    """Writes a tutorial with the project's settings, and offers it for download."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.result = widgets.HTML()
        choices = [("the tutorial that suits the job", ""), *((name, name) for name in tutorials.TUTORIALS)]
        self.tutorial = widgets.Dropdown(options=choices, value="")
        self.write = parts.button("Write the notebook", self._write, self.result)
        about = widgets.HTML(parts.text(_ABOUT, parts.GREY, small=True))
        super().__init__([about, parts.row(self.tutorial, self.write), self.result])

    def _write(self) -> None:
        project = self.project
        job = project.settings.job
        family = project.shown.base.family if project.shown else ""
        name = self.tutorial.value or tutorials.nearest(family, job.method, project.settings.draft.kind, job.model)
        shared = write_notebook(name, job, project.folder / f"{project.folder.name}.ipynb", may_rename=True)
        self.result.value = saving.offer(shared.path) + parts.text(shared.describe(), small=True)
