"""The default listener: a progress bar for each stage, in a notebook or a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.bars import Bar, say
from nbtrain.core.pictures import Pictures
from nbtrain.events import Stage

Item = TypeVar("Item")


class ProgressBar:
    """A listener that shows a bar for each stage, prints notices, and in a notebook shows the latest preview."""

    def __init__(self) -> None:
        self.notebook = hosts.in_notebook()
        self.bar: Any = None
        self.stage = Stage.STARTING
        self.loss: float | None = None
        self.preview: Any = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Progress(stage, done, total) if total:
                self._advance(stage, done, total)
            case events.Progress(stage) if stage not in events.INTERLUDES:
                self._close()
                say(f"{stage.capitalize()}...")
            case events.Step(step, total, loss):
                if self.loss is None:
                    self.loss = loss
                else:
                    self.loss = 0.95 * self.loss + 0.05 * loss  # a single step's loss is mostly noise
                self._advance(Stage.TRAINING, step, total, f"loss {self.loss:.3f}")
            case events.Preview(step, paths) if self.notebook:
                self._show(Pictures(paths, f"Preview at step {step}"))
            case events.Notice(text) | events.Recovered(text):
                say(text)
            case events.Planned(summary, _, duration) if duration:
                say(f"{summary}. It takes {duration}.")
            case events.Planned(summary):
                say(summary)
            case events.Queue(names, states) if not event.is_over:
                self._close()
                self.loss = None
                self.preview = None
                current = states.index("training")
                say(f"Job {current + 1} of {len(names)}: {names[current]}")
            case events.Finished() | events.Failed():
                self._close()

    def _advance(self, stage: Stage, done: int, total: int, note: str = "") -> None:
        if self.bar is None or stage != self.stage or total != self.bar.total or done < self.bar.n:
            self._close()
            interval = 0.2
            if not self.notebook and not sys.stderr.isatty():
                interval = 5.0  # a log file gets a line now and then, not five a second
            self.bar = Bar(desc=stage.capitalize(), total=total, initial=done, mininterval=interval)
            self.stage = stage
        if note:
            self.bar.set_postfix_str(note, refresh=False)
        self.bar.update(done - self.bar.n)
        if done == total:
            self._close()

    def _show(self, pictures: Pictures) -> None:
        from IPython.display import display

        if self.preview is None:
            self.preview = display(pictures, display_id=True)
        else:
            self.preview.update(pictures)

    def _close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None


def or_progress_bar(listener: events.Listener | None) -> events.Listener:
    """Return the listener, or a new `ProgressBar` for None."""
    if listener is None:
        return ProgressBar()
    return listener


def without_progress(listener: events.Listener) -> events.Listener:
    """Return a listener that drops `Progress` and `Finished`, for one part of a task that reports as a whole."""

    def forward(event: events.Event) -> None:
        if not isinstance(event, events.Progress | events.Finished):
            listener(event)

    return forward


def without_end(listener: events.Listener) -> events.Listener:
    """Return a listener that drops `Finished`, for a worker that runs before the task's main one."""

    def forward(event: events.Event) -> None:
        if not isinstance(event, events.Finished):
            listener(event)

    return forward


def with_progress(items: Collection[Item], stage: Stage, listener: events.Listener) -> Iterator[Item]:
    """Yield the items, and report progress before each and at the end."""
    for done, item in enumerate(items):
        listener(events.Progress(stage, done, len(items)))
        yield item
    listener(events.Progress(stage, len(items), len(items)))


def photo_counter(listener: events.Listener) -> Callable[[int, int], None]:
    """Return a function that reports how many photos have been read, where there are enough to wait for."""

    def count(done: int, total: int) -> None:
        if total >= 50:
            listener(events.Progress(events.Stage.CHECKING_PHOTOS, done, total))

    return count
