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
from nbtrain.core.remedies import Remedy, worded
from nbtrain.projects.attempts import name_of
from nbtrain_widgets import parts
from nbtrain_widgets.bridge import ControlsScript

DOUBLE_CLICK_SECONDS = 0.5
_NO_STEP = ("no step yet", None)
_REMEDIES = {
    Remedy.PUSH_PUBLICLY: 'Tick "public", or type another name under Repo.',
    Remedy.OVERWRITE: 'Type another name under Repo, or tick "overwrite" to have them replaced.',
    Remedy.SEE_GALLERY: 'Click "Show what would go" again, and then Push.',
    Remedy.TRAIN_FIRST: "Run the training cell first.",
    Remedy.GIVE_SOURCE: 'Click "Upload a source" first.',
    Remedy.GIVE_PROMPTS: "Type what to draw into the box for prompts.",
    Remedy.COMPARE_INSTEAD: 'Type some prompts, and click "Compare steps".',
    Remedy.SCORE_ALL: 'To see all, click "Compare steps".',
    Remedy.FULL_STRENGTH: "Set strength to 1.",
    Remedy.NAME_MODEL: "Put it back, or open this panel on nbtrain.Run(folder, model=...) with its new place.",
    Remedy.LIFT_MEMORY_LIMIT: 'To lift it, open this panel on nbtrain.Run(folder, memory_limit="auto").',
}
_panels: weakref.WeakValueDictionary[Any, Panel] = weakref.WeakValueDictionary()
"""The newest of each kind for each run. Rerunning a cell leaves the older ones without a view."""


class Panel(widgets.VBox):
    """The base of the panels: a choice of attempt and step, a status line and a result."""

    def __init__(self, run: Run) -> None:
        super().__init__(layout={"max_width": "960px"})
        self.run = run
        self.status = widgets.HTML()
        self.result = widgets.HTML()
        self.note = widgets.HTML()
        self.step = widgets.Dropdown(options=[_NO_STEP], layout={"width": "120px"})
        self.step.observe(lambda _: self.clear(), "value")
        self.attempt = widgets.Dropdown(layout={"width": "120px"})
        self.attempt.observe(self._choose_attempt, "value")
        self.attempt_row = parts.row(self.attempt)
        self.attempts = run.attempts or [run]
        self.remarks: list[str] = []
        self._last_trained_at = max(attempt.trained_at for attempt in self.attempts)
        self.add_class("nbtrain-panel")
        self.add_class(f"nbtrain-{type(self).__name__.lower()}")
        self._show_run()
        _panels[type(self), run.path] = self
        hosts.after_each_cell(_refresh_all)

    def refresh(self) -> None:
        """Go to the attempt that has trained since the last look, or to the latest if this one is gone."""
        self.attempts = self.run.attempts
        if not self.attempts:
            self.note.value = parts.text(f"{self.run.path} is gone. Run the training cell again.", parts.AMBER)
            parts.show(self.note, True)
            return
        latest = max(self.attempts, key=lambda attempt: attempt.trained_at)
        has_trained = latest.trained_at > self._last_trained_at and latest.step
        if has_trained:
            self._last_trained_at = latest.trained_at
        is_gone = self.run not in self.attempts
        earlier = self.run
        if latest is not self.run and (has_trained or is_gone):
            self._go_to(latest)
        else:
            self._show_run()
        if is_gone:
            note = f"{name_of(earlier.path).capitalize()} is gone, so this is {name_of(latest.path)}."
            self.status.value = parts.text(note, parts.AMBER)

    def _go_to(self, run: Run) -> None:
        earlier = self.run
        self.run = run
        self.follow_attempt(earlier)
        self.step.options = [_NO_STEP]
        self._show_run()
        self.clear()

    def _show_run(self) -> None:
        """A panel on the last step follows the run; one on an earlier step stays there."""
        attempts = tuple((name_of(run.path), str(run.path)) for run in self.attempts)
        self.attempt.unobserve(self._choose_attempt, "value")
        if attempts != tuple(self.attempt.options):
            self.attempt.options = attempts
        self.attempt.value = str(self.run.path)
        self.attempt.observe(self._choose_attempt, "value")
        parts.show(self.attempt_row, len(attempts) > 1)
        steps = self.run.steps[::-1]
        chosen = self.step.value
        options = tuple((f"step {step}", step) for step in steps) or (_NO_STEP,)
        if options != tuple(self.step.options):
            stays = chosen in steps and chosen != self.step.options[0][1]
            self.step.options = options
            self.step.value = chosen if stays else options[0][1]
        self.note.value = parts.text(self.run.unfinished_note(), parts.AMBER)
        parts.show(self.note, self.note.value)

    def choose_step_everywhere(self, step: int) -> None:
        """Have all panels that show this run use that step."""
        for panel in list(_panels.values()):
            if panel is not self and panel.run.path == self.run.path:
                panel.refresh()
                panel.step.value = step

    def show_trained(self, run: Run) -> None:
        """Have this panel, and all others on its run, show the run that a button has just trained."""
        for panel in [panel for panel in _panels.values() if panel.run.path == self.run.path]:
            panel.attempts = run.attempts
            panel._go_to(run)
        _refresh_all()

    def follow_attempt(self, earlier: Run) -> None:
        """Renew what was filled in from the `earlier` run."""

    def clear(self) -> None:
        """Remove the last result, since it is of another step or attempt."""
        self.status.value = self.result.value = ""

    def lay_out(self, *rows: Any) -> None:
        """Put the panel's own rows between the shared parts."""
        self.children = (self.attempt_row, self.note, *rows, self.status, self.result, ControlsScript())

    def action(self, label: str, work: Callable[[], str], primary: bool = True) -> Any:
        """Return a button that shows the HTML that `work` returns.

        A click that was made while the kernel was busy arrives just after the work, and does not repeat it.
        """
        done_at = 0.0
        done_with = None

        def run() -> None:
            nonlocal done_at, done_with
            if self._inputs() == done_with and time.monotonic() - done_at < DOUBLE_CLICK_SECONDS:
                return
            self.result.value = ""
            self.remarks = []
            parts.wipe_tokens(*vars(self).values())
            meant = self.run
            self.refresh()
            if self.run is not meant:  # the click was for another attempt
                self.status.value += parts.text(f"Click {label} again for {name_of(self.run.path)}.", parts.AMBER)
                return
            if not self.attempts:
                self.status.value = ""
                return
            self.status.value = parts.text("Working...", parts.GREY)
            try:
                with worded(_REMEDIES):
                    self.result.value = work()
                self.status.value = parts.text("\n".join(self.remarks), parts.GREY)
                done_at = time.monotonic()
                done_with = self._inputs()
            except KeyboardInterrupt:
                self.status.value = parts.text("Stopped.", parts.AMBER)

        return parts.button(label, run, self.status, primary)

    def listen(self, event: events.Event) -> None:
        """Show the progress of an action in the status line."""
        if isinstance(event, events.Step):
            event = events.Progress(events.Stage.TRAINING, event.step, event.total)
        if isinstance(event, events.Progress):
            count = f": {event.done} of {event.total}" if event.total else "..."
            self.status.value = parts.text("\n".join([*self.remarks, event.stage.capitalize() + count]), parts.GREY)
        elif isinstance(event, events.Notice | events.Recovered):
            self.remarks.append(event.text)
            self.status.value = parts.text("\n".join(self.remarks), parts.GREY)

    def _choose_attempt(self, change: dict[str, Any]) -> None:
        [chosen] = [run for run in self.attempts if str(run.path) == change["new"]]
        try:
            self._go_to(chosen)
        except (NbtrainError, OSError):  # it has been deleted since the list was made
            self.refresh()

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
