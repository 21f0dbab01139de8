"""The form's choice between the fast and the classic recipe."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as widgets

from nbtrain import Job
from nbtrain_widgets import parts

_ABOUT = {
    "fast": "A fraction of the work. Steps and rank follow your photos. So far it is proven on small models.",
    "classic": "The recipe that diffusers publishes, and that most guides assume. It takes several times as long.",
}
_OVERRULING = ("steps", "epochs", "learning_rate", "optimizer", "rank", "num_class_images")


class RecipeSwitch(widgets.VBox):
    def __init__(self, choose: Callable[[str], None]) -> None:
        self.control = widgets.ToggleButtons(options=list(_ABOUT), value=None, style={"button_width": "78px"})
        self.control.observe(lambda change: choose(change["new"]), "value")
        self.about = widgets.HTML(layout={"margin": "0 0 4px 196px"})
        super().__init__([parts.row(widgets.Label("Recipe", layout={"width": "190px"}), self.control), self.about])
        self.add_class("nbtrain-recipe-switch")

    def display(self, job: Job | None) -> None:
        """While a setting is wrong, it stays as it was."""
        if job is None:
            return
        own = ", ".join(name for name in _OVERRULING if name in job.model_fields_set)
        self.control.value = job.recipe
        self.about.value = parts.text(
            _ABOUT[job.recipe] + (f" These are set, and stay with either recipe: {own}." if own else ""),
            parts.GREY,
            small=True,
        )
        parts.show(self, job.training_method.has_frozen_base)
