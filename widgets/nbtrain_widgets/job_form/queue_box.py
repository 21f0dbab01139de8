"""The form's fold for a queue of variations on its job."""

from __future__ import annotations

import functools

import ipywidgets as widgets

from nbtrain import Job
from nbtrain.projects import variations
from nbtrain.projects.project import Project
from nbtrain_widgets import parts

_ABOUT = (
    "Each value becomes an attempt of its own, with the form's other settings. To train them one after another, run"
    " the cell with nbtrain.train_all(form.queued_jobs())."
)
_USUAL = ("learning_rate", "rank", "steps", "recipe", "resolution", "seed")


class QueueBox(widgets.VBox):
    def __init__(self, project: Project) -> None:
        self.project = project
        others = sorted(Job.model_fields.keys() - {*_USUAL, *variations.NOT_VARIED})
        self.setting = widgets.Dropdown(options=[*_USUAL, *others], layout={"width": "190px"})
        self.values = widgets.Text(placeholder="Values, such as 5e-5, 2e-4")
        self.status = widgets.HTML()
        self.add = parts.button("Add to the queue", self._add, self.status)
        self.rows = widgets.VBox()
        self._shown: list[str] = []
        about = widgets.HTML(parts.text(_ABOUT, parts.GREY, small=True))
        super().__init__([about, parts.row(self.setting, self.values, self.add), self.status, self.rows])
        self.add_class("nbtrain-variations")

    def display(self) -> None:
        """List the queued variations."""
        queued = self.project.settings.draft.variations
        labels = [variations.in_words(changes) for changes in queued]
        if labels == self._shown:
            return
        self._shown = labels
        rows = []
        for changes, label in zip(queued, labels, strict=True):
            remove = parts.button("Remove", functools.partial(self._remove, changes), self.status)
            rows.append(parts.row(remove, widgets.HTML(parts.text(label))))
        self.rows.children = rows

    def _add(self) -> None:
        self.status.value = ""
        parts.wipe_tokens(self.values)
        variations.add(self.project, self.setting.value, self.values.value)
        self.values.value = ""
        self.display()

    def _remove(self, changes: dict[str, object]) -> None:
        variations.remove(self.project, changes)
        self.display()
