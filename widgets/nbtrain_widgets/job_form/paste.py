"""The form's box for another trainer's recipe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbtrain import UserError
from nbtrain.projects.project import Project
from nbtrain.recipes.importing import without_secrets
from nbtrain_widgets import parts

_ABOUT = (
    "Paste a command or a config for diffusers, kohya, musubi-tuner, ai-toolkit or OneTrainer, or the path of one or of"
    " a LoRA file. It is read, and never run. Its settings take the place of the form's; your photos stay, with their"
    " captions, Name and Class."
)


class PasteBox(widgets.VBox):
    """Imports a pasted recipe into the project, and offers Undo."""

    def __init__(self, project: Project, refresh: Callable[[], None]) -> None:
        self.project = project
        self.refresh = refresh
        self.report = widgets.HTML()
        self.text = widgets.Textarea(
            placeholder="accelerate launch train_dreambooth_lora.py ...", rows=6, layout={"width": "98%"}
        )
        self.text.observe(self._wipe_secrets, "value")
        self.take = parts.button("Import", self._import, self.report, primary=True)
        self.undo = parts.button("Undo", self._undo, self.report)
        self._restore: Callable[[], None] = lambda: None
        parts.show(self.undo, False)
        about = widgets.HTML(parts.text(_ABOUT, parts.GREY, small=True))
        super().__init__([about, self.text, parts.row(self.take, self.undo), self.report])
        self.add_class("nbtrain-paste")

    def _wipe_secrets(self, change: dict[str, Any]) -> None:
        """Take tokens out at once, since a widget's state can be saved with the notebook."""
        self.text.value = without_secrets(change["new"])

    def _import(self) -> None:
        if not self.text.value.strip():
            raise UserError("Paste a recipe first.")
        imported, self._restore = self.project.take_recipe(self.text.value)
        self.refresh()
        report, _, to_check = imported.report().partition("\nBefore you train:")
        page = parts.text(report, small=True)
        if to_check:
            page = parts.text(f"Before you train:{to_check}", parts.AMBER) + page
        self.report.value = page
        parts.show(self.undo, True)

    def _undo(self) -> None:
        self._restore()
        self.refresh()
        self.report.value = parts.text("The settings are as they were before.", parts.GREEN)
        parts.show(self.undo, False)
