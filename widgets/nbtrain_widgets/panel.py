"""`Panel`: what all panels share. It reads the run anew before each action, and after each cell."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ipywidgets as widgets

from nbtrain import NbtrainError, Run, events
from nbtrain.core import hosts
from nbtrain.projects.attempts import number_of
from nbtrain_widgets import parts

DOUBLE_CLICK_SECONDS = 0.5
_panels: weakref.WeakValueDictionary[Any, Panel] = weakref.WeakValueDictionary()
"""The newest of each kind for each run. Rerunning a cell leaves the older ones without a view."""


class Panel(widgets.VBox):
    def __init__(self, run: Run) -> None:
        super().__init__(layout={"max_width": "960px"})
        self.run, self.status, self.result, self.note = run, widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.step = widgets.Dropdown(options=[("no step yet", None)], layout={"width": "120px"})
        self.step.observe(lambda _: self.clear(), "value")
        self.attempt = widgets.Dropdown(layout={"width": "120px"})
        self.attempt.observe(self._choose_attempt, "value")
        self.remarks: list[str] = []
        self.add_class(f"nbtrain-{type(self).__name__.lower()}")
        self.refresh()
        _panels[type(self), run.path] = self
        hosts.after_each_cell(_refresh_all)

    def refresh(self) -> None:
        """A panel on the last step follows the run; one on an earlier step stays there."""
        attempts = tuple((f"attempt {number_of(run.path)}", str(run.path)) for run in self.run.attempts)
        if attempts != tuple(self.attempt.options):
            self.attempt.unobserve(self._choose_attempt, "value")
            self.attempt.options = attempts
            self.attempt.value = str(self.run.path)
            self.attempt.observe(self._choose_attempt, "value")
        parts.show(self.attempt, len(attempts) > 1)
        steps, chosen = self.run.steps[::-1], self.step.value
        options = tuple((f"step {step}", step) for step in steps) or (("no step yet", None),)
        if options != tuple(self.step.options):
            stays = chosen in steps and chosen != self.step.options[0][1]
            self.step.options = options
            self.step.value = chosen if stays else options[0][1]
        self.note.value = parts.text(self.run.unfinished_note(), parts.AMBER)
        parts.show(self.note, self.note.value)

    def follow_attempt(self, earlier: Run) -> None:
        """Renew what was filled in from the `earlier` run."""

    def clear(self) -> None:
        self.status.value = self.result.value = ""

    def lay_out(self, *rows: Any) -> None:
        self.children = (self.attempt, self.note, *rows, self.status, self.result)

    def action(self, label: str, work: Callable[[], str], primary: bool = True) -> Any:
        """A click that was made while the kernel was busy arrives just after the work, and must not repeat it."""
        done_at, done_with = 0.0, None

        def run() -> None:
            nonlocal done_at, done_with
            if self._inputs() == done_with and time.monotonic() - done_at < DOUBLE_CLICK_SECONDS:
                return
            self.result.value, self.remarks = "", []
            parts.wipe_tokens(*vars(self).values())
            self.refresh()
            self.status.value = parts.text("Working...", parts.GREY)
            try:
                self.result.value = work()
                self.status.value = parts.text("\n".join(self.remarks), parts.GREY)
                done_at, done_with = time.monotonic(), self._inputs()
            except KeyboardInterrupt:
                self.status.value = parts.text("Stopped.", parts.AMBER)

        return parts.button(label, run, self.status, primary)

    def listen(self, event: events.Event) -> None:
        if isinstance(event, events.Progress):
            count = f": {event.done} of {event.total}" if event.total else "..."
            self.status.value = parts.text("\n".join([*self.remarks, event.stage.capitalize() + count]), parts.GREY)
        elif isinstance(event, events.Notice | events.Recovered):
            self.remarks.append(event.text)
            self.status.value = parts.text("\n".join(self.remarks), parts.GREY)

    def _choose_attempt(self, change: dict[str, Any]) -> None:
        earlier, self.run = (
            self.run,
            next((run for run in self.run.attempts if str(run.path) == change["new"]), self.run),
        )
        self.follow_attempt(earlier)
        self.step.options = [("no step yet", None)]
        self.refresh()
        self.clear()

    def _inputs(self) -> list[object]:
        return [
            part.value for part in _everything_in(self) if hasattr(part, "value") and not isinstance(part, widgets.HTML)
        ]


def _everything_in(widget: Any) -> list[Any]:
    return [widget, *(inner for child in getattr(widget, "children", ()) for inner in _everything_in(child))]


def _refresh_all(*_: object) -> None:
    for panel in list(_panels.values()):
        with suppress(NbtrainError, OSError):  # its next action says what is wrong
            panel.refresh()
