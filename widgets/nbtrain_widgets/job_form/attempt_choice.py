"""The form's line that says what Train will do, with a choice of attempt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbtrain.projects.attempts import Outlook
from nbtrain_widgets import parts


class AttemptChoice(widgets.Box):
    def __init__(self, choose: Callable[[str], None]) -> None:
        self.text = widgets.HTML()
        self.control = widgets.Dropdown(layout={"width": "auto"})

        def chosen(change: dict[str, Any]) -> None:
            choose(change["new"])

        self.control.observe(chosen, "value")
        super().__init__([self.text, self.control], layout={"flex_flow": "row wrap", "align_items": "center"})
        self.add_class("nbtrain-outlook")

    def display(self, outlook: Outlook | None) -> None:
        """Say what training would do, and list the attempts to choose from."""
        parts.show(self, outlook)
        if not outlook:
            self.text.value = ""
            return
        self.text.value = f"<b>{parts.text(outlook.text)}</b>"
        options = tuple((f"Train {label}", str(output)) for output, label in outlook.choices.items())
        if options != tuple(self.control.options):
            self.control.options = options
        self.control.value = outlook.resolved.job.output
        parts.show(self.control, len(options) > 1)
