"""The form's choice between the fast and the classic recipe."""

from __future__ import annotations

from collections.abc import Callable, Collection

import ipywidgets as widgets

from nbtrain import Job
from nbtrain.core import fast_recipe
from nbtrain_widgets import parts

_ABOUT = {
    "fast": "It learns sooner, and its steps and rank follow your photos. So far it is proven on small models.",
    "classic": "The recipe that diffusers publishes, and that most guides assume.",
}


class RecipeSwitch(widgets.VBox):
    def __init__(self, choose: Callable[[str], None], update: Callable[..., None]) -> None:
        self.control = widgets.ToggleButtons(options=list(_ABOUT), value=None, style={"button_width": "78px"})
        self.control.observe(lambda change: choose(change["new"]), "value")
        self.about = widgets.HTML(layout={"margin": "0 0 4px 196px"})
        self.overruling: list[str] = []
        self.reset = parts.button("Use the recipe's values", lambda: update(**dict.fromkeys(self.overruling)))
        label = widgets.Label("Recipe", layout={"width": "190px"})
        super().__init__([parts.row(label, self.control, self.reset), self.about])
        parts.show(self.reset, False)
        self.add_class("nbtrain-recipe-switch")

    def display(self, job: Job | None, typed: Collection[str]) -> None:
        """While a setting is wrong, it stays as it was."""
        if job is None:
            return
        given = {name for name, value in job.given().items() if value != "auto"}
        self.overruling = [name for name in fast_recipe.SETTINGS if name in typed and name in given]
        own = f" These are set, and stay with either recipe: {', '.join(self.overruling)}." if self.overruling else ""
        self.control.value = job.recipe
        self.about.value = parts.text(_ABOUT[job.recipe] + own, parts.GREY, small=True)
        parts.show(self.reset, self.overruling)
        parts.show(self, job.training_method.has_frozen_base)
