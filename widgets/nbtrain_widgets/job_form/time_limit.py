"""The form's choice of a time limit, and its warning about a job that may outlast a visit to Colab."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

import nbtrain
from nbtrain.planning import explanation
from nbtrain.planning.times import VISIT_MINUTES
from nbtrain_widgets import parts

_USUAL_MINUTES = (10, 20, 30, 45, 60, 90, VISIT_MINUTES)
_NO_LIMIT = 0


class TimeLimit(widgets.VBox):
    """Sets `minutes`. If they are too few, it offers the smaller job for which they are enough."""

    def __init__(self, choose: Callable[[float | None], None], apply: Callable[[dict[str, Any]], None]) -> None:
        self.control = widgets.Dropdown(options=_options(_NO_LIMIT), value=_NO_LIMIT, layout={"width": "160px"})
        self.control.observe(lambda change: choose(change["new"] or None), "value")
        self.quicker: dict[str, Any] = {}
        self.offer = parts.button("Use the job that fits the time", lambda: apply(self.quicker), primary=True)
        self.warning = widgets.HTML()
        label = widgets.Label("Train for", layout={"width": "190px"})
        super().__init__([parts.row(label, self.control, self.offer), self.warning])
        self.add_class("nbtrain-time-limit")
        self.display_plan(None)

    def display(self, minutes: float | None) -> None:
        """Show the job's `minutes`."""
        chosen = minutes or _NO_LIMIT
        if _options(chosen) != tuple(self.control.options):
            self.control.options = _options(chosen)
        self.control.value = chosen

    def display_plan(self, plan: nbtrain.Plan | None) -> None:
        """Show what the plan says about the job's time, or nothing if there is no plan."""
        self.quicker = {}
        warning = ""
        if plan:
            self.quicker = plan.quicker or {}
            warning = explanation.visit_warning(plan)
        self.warning.value = parts.text(warning, parts.AMBER)
        parts.show(self.warning, warning)
        parts.show(self.offer, self.quicker)


def _options(chosen: float) -> tuple[tuple[str, float], ...]:
    """Return the usual choices, and the chosen one if that was typed elsewhere."""
    limits = sorted({*_USUAL_MINUTES, chosen} - {_NO_LIMIT})
    return ("all of its steps", _NO_LIMIT), *((f"{minutes:g} minutes", minutes) for minutes in limits)
