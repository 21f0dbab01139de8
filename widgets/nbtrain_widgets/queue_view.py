"""The dashboard's list of `train_all`'s jobs."""

from __future__ import annotations

from typing import Any

from nbtrain import events
from nbtrain_widgets import parts

_COLOURS = {
    "waiting": parts.GREY,
    "training": parts.BLUE,
    "finished": parts.GREEN,
    "stopped": parts.AMBER,
    "failed": parts.RED,
}


class QueueView:
    """One output that lists the jobs of a queue, each with its state."""

    def __init__(self) -> None:
        self.queue = events.Queue([], [], [])
        self._output: Any = None

    @property
    def is_under_way(self) -> bool:
        """Whether a job of the queue is training."""
        return not self.queue.is_over

    @property
    def current(self) -> int:
        """The index of the job that is training."""
        return self.queue.states.index("training")

    def show(self, queue: events.Queue) -> None:
        """Update the list. A new queue gets an output of its own."""
        from IPython.display import display

        is_new = not self.is_under_way
        self.queue = queue
        bundle = {"text/html": self.page(), "text/plain": "\n".join(line for line, _ in self._lines())}
        if is_new:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)

    def page(self) -> str:
        """Return the list as HTML."""
        states = self.queue.states
        if not states:
            return ""
        heading = parts.text(f"Queue: {states.count('finished')} of {len(states)} finished")
        lines = "".join(parts.text(line, colour) for line, colour in self._lines())
        return f'<div class="nbtrain-queue" style="max-width:820px"><b>{heading}</b>{lines}</div>'

    def _lines(self) -> list[tuple[str, str]]:
        jobs = enumerate(zip(self.queue.names, self.queue.states, self.queue.errors, strict=True), 1)
        lines = []
        for number, (name, state, error) in jobs:
            # This stays in a saved notebook, where "training" might no longer be true.
            word = "started" if state == "training" else state
            line = f"{number}. {name}: {word}"
            if error:
                line += f". {error}"
            lines.append((line, _COLOURS[state]))
        return lines
