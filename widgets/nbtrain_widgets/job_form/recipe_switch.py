"""The form's choice between the classic and the fast recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets

from nbtrain.projects.draft import UNSET
from nbtrain.resolving.resolved import Resolved
from nbtrain.settings import fast_recipe
from nbtrain_widgets import parts

_ABOUT = {
    "classic": "it follows the recipe that diffusers and the model's authors publish.",
    "fast": "it learned sooner on a small practice model, and is untried on real text-to-image weights.",
}


class RecipeSwitch(widgets.VBox):
    """Two buttons for the recipes, and one that clears the typed settings that overrule them."""

    def __init__(self, choose: Callable[[str], None], update: Callable[..., None]) -> None:
        self.control = widgets.ToggleButtons(options=list(_ABOUT), value=None, style={"button_width": "78px"})
        self.control.observe(lambda change: choose(change["new"]), "value")
        self.about = widgets.HTML(layout={"margin": "0 0 4px 196px"})
        self._update = update
        self._overruling: dict[str, Any] = {}
        self._cleared: dict[str, Any] = {}
        self.reset = parts.button("Use the recipe's values", self._clear)
        self.undo = parts.button("Undo", lambda: update(**self._cleared))
        label = widgets.Label("Recipe", layout={"width": "190px"})
        super().__init__([parts.row(label, self.control, self.reset, self.undo), self.about])
        parts.show(self.reset, False)
        parts.show(self.undo, False)
        self.add_class("nbtrain-recipe-switch")

    def display(self, resolved: Resolved | None, typed: Mapping[str, Any], durations: Mapping[str, str]) -> None:
        """`durations` has each recipe's planned time."""
        if resolved is None:
            return
        job = resolved.job
        given = {name for name, value in typed.items() if value not in ("auto", UNSET)}
        self._overruling = {name: typed[name] for name in fast_recipe.SETTINGS if name in given}
        if self._overruling:  # Undo must not overwrite what has been typed since
            self._cleared = {}
        lines = []
        for recipe, about in _ABOUT.items():
            time = f", {durations[recipe]}" if recipe in durations else ""
            lines.append(f"{recipe.capitalize()}{time}: {about}")
        if self._overruling:
            lines.append(f"These are set, and stay with either recipe: {', '.join(self._overruling)}.")
        self.control.value = job.recipe
        self.about.value = parts.text("\n".join(lines), parts.GREY, small=True)
        parts.show(self.reset, self._overruling)
        parts.show(self.undo, self._cleared)
        parts.show(self, job.training_method.has_frozen_base)

    def _clear(self) -> None:
        self._cleared = self._overruling
        self._update(**dict.fromkeys(self._overruling))
