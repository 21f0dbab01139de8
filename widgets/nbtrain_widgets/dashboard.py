"""`Dashboard`: a listener for `train` that draws the run as it goes."""

from __future__ import annotations

import math
import time
from collections import deque
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts, pictures
from nbtrain.events import Stage
from nbtrain.kernel.progress import ProgressBar
from nbtrain_widgets import parts
from nbtrain_widgets.chart import loss_chart
from nbtrain_widgets.fleeting import fleeting_text
from nbtrain_widgets.queue_view import QueueView

REDRAW_SECONDS = 0.5
PATIENCE_SECONDS = 8
MOST_PREVIEWS = 12
_FREQUENT_EVENTS = (events.Step, events.Progress, events.Saved, events.Mirrored, events.Validation, events.Preview)


class Dashboard:
    """Shows a run's progress, loss curve and previews. Pass one to `train` as `on_event`.

    It is plain output that the running cell rewrites, so its last state stays in a saved notebook. Outside a notebook
    it is a progress bar.
    """

    def __init__(self) -> None:
        self.queue = QueueView()
        self._reset()

    def _reset(self) -> None:
        self.progress = events.Progress(Stage.STARTING)
        self.plan = events.Planned("", 0.0)
        self.step = self.total = 0
        self.has_stepped = False
        self.training: list[tuple[int, float]] = []
        self.validation: list[tuple[int, float]] = []
        self.previews: list[tuple[int, str]] = []
        self.remarks: list[tuple[str, str]] = []
        self.loss_warning = ""
        self.kept: dict[str, str] = {}
        self.ending = self.title = ""
        self.peak_gib = 0.0
        self._pace: deque[tuple[float, int]] = deque(maxlen=50)
        self._outputs: list[Any] = []
        self._drawn_at = -REDRAW_SECONDS
        self._drawn_previews = 0
        self._fallback = None if hosts.in_notebook() else ProgressBar()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Queue) and not self._fallback:
            self._follow(event)
            return
        if self.ending and self.queue.is_under_way and isinstance(event, events.Notice):
            self._note(event)  # it is still about the job that has just ended
            self._draw()
            return
        if self.ending:
            self._reset()
        self._note(event)
        if self._fallback:
            self._fallback(event)
        # Anything but a count may be followed by a long silence, so it is drawn at once.
        elif not self._is_a_count(event) or time.monotonic() - self._drawn_at >= REDRAW_SECONDS:
            self._draw()

    def _repr_html_(self) -> str:
        return self.queue.page() + self._figures() + self._gallery()

    def _follow(self, queue: events.Queue) -> None:
        """Give each job outputs of its own under the queue's, so that all of them stay in the notebook."""
        if self._outputs and not self.ending and not self.queue.is_under_way:
            self._outputs[0].update({"text/html": "", "text/plain": ""}, raw=True)  # the checks' progress
        elif self._outputs and not self.ending:
            self.ending = "Failed" if queue.errors[self.queue.current] else "Stopped"
            self._draw()
        self.queue.show(queue)
        if not queue.is_over:
            self._reset()
            self.title = queue.names[self.queue.current]

    def _note(self, event: events.Event) -> None:
        match event:
            case events.Progress(stage) if stage not in events.INTERLUDES:
                self._advance(event)
            case events.Step(step, total, loss):
                self._advance(events.Progress(Stage.TRAINING, step, total))
                self.training.append((step, loss))
                self.step = step
                self.total = total
                self.has_stepped = True
                self.peak_gib = max(self.peak_gib, event.peak_gib or 0)
            case events.Validation(step, loss):
                self.validation.append((step, loss))
            case events.Preview(step, paths):
                self.previews += [(step, _figure(step, path)) for path in paths]
            case events.Earlier(step, total, losses, validation, previews):
                self.step = step
                self.total = total
                self.training = list(losses)
                self.validation = list(validation)
                self.previews = [(at, _figure(at, path)) for at, path in _thinned(previews)]
            case events.Planned():
                self.plan = event
            case events.Saved(step) | events.Mirrored(step):
                self.kept[type(event).__name__] = f"step {step} at {time.strftime('%H:%M')}"
            case events.Notice(text) if text in hosts.LOSS_WARNINGS:
                self.loss_warning = text  # later remarks must not push it out of sight
            case events.Notice(text):
                self.remarks.append((text, parts.GREY))
            case events.Recovered(text):
                self.remarks.append((text, parts.AMBER))
            case events.Finished(stopped):
                self.ending = "Stopped" if stopped else "Finished"
            case events.Failed():
                self.ending = "Failed"

    def _advance(self, progress: events.Progress) -> None:
        if progress.stage != self.progress.stage:
            self._pace.clear()
        self.progress = progress
        self._pace.append((time.monotonic(), progress.done))

    def _is_a_count(self, event: events.Event) -> bool:
        """Return whether the event is one of many in a stage that is under way."""
        return isinstance(event, _FREQUENT_EVENTS) and len(self._pace) > 1

    def _headline(self) -> tuple[str, float]:
        progress = self.progress
        if self.ending and self.total:
            return f"{self.ending} at step {self.step} of {self.total}", self.step / self.total
        if self.ending:
            return self.ending, 1.0
        if not progress.total:
            return f"{progress.stage.capitalize()}...", 0.0
        headline = f"{progress.stage.capitalize()}: {progress.done} of {progress.total}{self._time_left()}"
        return headline, progress.done / progress.total

    def _time_left(self) -> str:
        began, first = self._pace[0]
        now, done = self._pace[-1]
        if done <= first:
            return ""
        seconds = (now - began) / (done - first) * (self.progress.total - done)
        if seconds >= 90:
            return f", about {seconds / 60:.0f} min left"
        return f", about {seconds:.0f} s left"

    def _last_seen(self) -> str:
        """Return a headline that stays true after the kernel has gone."""
        if self.progress.stage is Stage.TRAINING and self.total:
            place = f"at step {self.step} of {self.total}"
        elif self.progress.stage is Stage.TRAINING:
            place = "before the first step"
        else:
            place = f'at "{self.progress.stage}"'
        return f"Last seen {place}. If no cell is running, run this one again to continue."

    def _patience(self) -> float:
        """Return for how many seconds the headline holds without news."""
        if len(self._pace) < 2:
            return PATIENCE_SECONDS
        began, _ = self._pace[0]
        now, _ = self._pace[-1]
        return max(PATIENCE_SECONDS, 3 * (now - began) / (len(self._pace) - 1))

    def _figures(self) -> str:
        headline, share = self._headline()
        title = f"{self.title}: " if self.title else ""
        heading = parts.text(title + headline)
        if not self.ending:
            heading = fleeting_text(title + headline, title + self._last_seen(), self._patience())
        colour = {"Finished": parts.GREEN, "Stopped": parts.AMBER, "Failed": parts.RED}.get(self.ending, parts.BLUE)
        plan = self.plan
        facts = [plan.summary]
        if plan.duration and not self.has_stepped and not self.ending:
            facts.append(f"Time: {plan.duration}")
        if plan.peak_gib:
            memory = f"Memory: {plan.peak_gib:.2f} GiB planned"
            if self.peak_gib:
                memory += f", {self.peak_gib:.2f} used"
            facts.append(memory)
        facts += [f"{what}: {when}" for what, when in self.kept.items()]
        return (
            '<div class="nbtrain-dashboard"'
            f' style="max-width:820px"><b>{heading}</b>{parts.bar(share, colour)}'
            + parts.text("  ·  ".join(filter(None, facts)), small=True)
            + parts.text(self.loss_warning, parts.AMBER)
            + loss_chart(self.training, self.validation, self.total or 1)
            + "".join(parts.text(text, tone, small=True) for text, tone in self.remarks[-8:])
            + "</div>"
        )

    def _gallery(self) -> str:
        return pictures.html_row(figure for _, figure in _thinned(self.previews))

    def _draw(self) -> None:
        from IPython.display import display

        def bundle(page: str, plain: str) -> dict[str, str]:
            return {"text/html": page, "text/plain": plain}

        self._drawn_at = time.monotonic()
        figures = bundle(self._figures(), self._headline()[0] if self.ending else self._last_seen())
        # The previews are an output of their own, so that they are sent only when they change.
        self._outputs = self._outputs or [display(bundle("", ""), raw=True, display_id=True) for _ in range(2)]
        self._outputs[0].update(figures, raw=True)
        if self._drawn_previews != len(self.previews):
            self._drawn_previews = len(self.previews)
            self._outputs[1].update(bundle(self._gallery(), f"{len(self.previews)} previews"), raw=True)


def _figure(step: int, path: str) -> str:
    return pictures.html_figure(pictures.load(Path(path)), f"step {step}", 128)


def _thinned(previews: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Return the previews of evenly spaced steps, always with the last."""
    steps = list(dict.fromkeys(step for step, _ in previews))
    stride = max(1, math.ceil(len(previews) / MOST_PREVIEWS))
    shown = steps[::-stride]
    return [preview for preview in previews if preview[0] in shown]
