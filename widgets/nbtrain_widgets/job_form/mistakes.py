"""What is wrong with the settings that have no field in sight, and buttons that mend it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbtrain.projects.project import Project
from nbtrain_widgets import parts


class Mistakes(widgets.VBox):
    """`change` makes a change to the project, and shows the form again."""

    def __init__(self, project: Project, change: Callable[[Callable[[], object]], None]) -> None:
        self.project = project
        self.text = widgets.HTML()
        self.forget = parts.button("Take out the names that no photo has", lambda: change(project.forget_unknown_names))
        self.take_out = parts.button("", lambda: change(self._take_out_unknown_settings))
        self.rewrite = parts.button(
            "Set job.toml aside, and write it anew", lambda: change(project.settings.set_job_file_aside)
        )
        self.overruled = widgets.HTML()
        self.obey = parts.button("Use the cell's values", lambda: change(self._obey_the_cell))
        mending = parts.row(self.forget, self.take_out, self.rewrite)
        super().__init__([self.text, mending, parts.row(self.overruled, self.obey)])

    def display(self, messages: list[str]) -> None:
        """Show the messages, and the buttons that mend them."""
        project = self.project
        self.text.value = parts.text("\n".join(messages), parts.RED)
        parts.show(self.text, messages)
        parts.show(self.forget, project.unknown_names())
        unknown = project.unknown_settings()
        self.take_out.description = f"Take out {', '.join(unknown)}"
        parts.show(self.take_out, unknown)
        parts.show(self.rewrite, any(error.code == "unreadable_job_file" for error in project.errors()))
        overruled = project.settings.overruled_arguments()
        lines = [
            f"The cell says {name} = {_shown(said)}, but a later change to {_shown(holding)} holds."
            for name, (said, holding) in overruled.items()
        ]
        self.overruled.value = parts.text("\n".join(lines), parts.GREY, small=True)
        parts.show(self.overruled, overruled)
        parts.show(self.obey, overruled)

    def _take_out_unknown_settings(self) -> None:
        self.project.settings.apply(dict.fromkeys(self.project.unknown_settings()))

    def _obey_the_cell(self) -> None:
        settings = self.project.settings
        settings.apply({name: said for name, (said, _) in settings.overruled_arguments().items()})


def _shown(value: Any) -> str:
    if value is None:
        return "the default"
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, ensure_ascii=False)
