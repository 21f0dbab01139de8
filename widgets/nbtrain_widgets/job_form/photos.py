"""`PhotoManager`: the form's uploader and grid. It passes what `static/grid.js` asks for on to the project."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import nbtrain
from nbtrain import NbtrainError, UserError, events
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import counted
from nbtrain.kernel import auditing, masking
from nbtrain.projects.close_up import CloseUp
from nbtrain.projects.pages import FILTERS, Pages
from nbtrain.projects.project import Project
from nbtrain.resolving.resolved import Resolved
from nbtrain_widgets.bridge import Bridge
from nbtrain_widgets.receiver import Files, Receiver

READING_SECONDS = 0.5
"""How long photos are read at a time. The rest wait for the grid's next request, so the form stays usable."""
_SCRIPTS = ("uploader.js", "tile.js", "close_up.js", "grid.js")


class PhotoManager(Bridge):
    """The uploader and the grid.

    `refresh` shows the project again after a look at the disk. `redisplay` does so without one.
    """

    def __init__(self, project: Project, refresh: Callable[[], None], redisplay: Callable[[], None]) -> None:
        self.project = project
        self.pages = Pages(project)
        self.refresh = refresh
        self.redisplay = redisplay
        self.calls = 0
        """Each time that this rises, the form scrolls into view."""
        self.receiver = Receiver(self._store)
        handlers: dict[str, Callable[..., object]] = {
            **self.receiver.handlers,
            "look": refresh,
            "fill": self._fill,
            "open": self._open,
            "paint": lambda file, mask: self._change_mask(file, lambda photo: photo.paint(mask)),
            "reset_mask": functools.partial(self._change_mask, change=CloseUp.reset),
            "drop_mask": functools.partial(self._change_mask, change=CloseUp.drop),
            "caption": functools.partial(self._run_model, self._caption),
            "audit": functools.partial(self._run_model, self._audit),
            "mask": functools.partial(self._run_model, self._mask),
        }
        for action in ("show", "edit", "remove", "restore", "replace", "undo", "crop"):
            handlers[action] = functools.partial(self.act, action)
        fallback = f"Starting the photo grid. If it stays away, put your photos into {project.photos}."
        super().__init__(_SCRIPTS, handlers, ("pictures", "page", "close_up"), fallback, inboxes=8)

    def display(self) -> None:
        """Send the present page to the browser."""
        view = self.pages.view()
        # The pictures go apart, so that an edit does not send them again.
        self.publish("pictures", {tile["key"]: tile.pop("picture") for tile in view["tiles"]})
        self.publish("page", view | {"filters": FILTERS, "calls": self.calls})

    def act(self, action: str, **arguments: Any) -> None:
        """Call the method of `Pages` that has this name, and show what has become of it."""
        with self.project.settings.lock:
            try:
                refuse_tokens({"What you typed": arguments})
                if action == "show" and not self.project.pending:
                    self.project.look(READING_SECONDS)
                getattr(self.pages, action)(**arguments)
            except (NbtrainError, OSError) as error:
                self.pages.say(str(error), is_error=True)
            if action in ("undo", "crop"):
                self.refresh()
            else:
                self.redisplay()

    def _fill(self) -> None:
        self.project.read_on(2 * READING_SECONDS)
        if not self.project.pending:
            self.pages.show()
        self.redisplay()

    def _open(self, file: str) -> None:
        self.publish("close_up", None)
        self.publish("close_up", self.pages.close_up(file).view())

    def _change_mask(self, file: str, change: Callable[[CloseUp], None]) -> None:
        change(self.pages.close_up(file))
        self.refresh()
        self.publish("close_up", self.pages.close_up(file).view())

    def _run_model(self, work: Callable[[events.Listener], None]) -> None:
        """Runs without the project's lock, since it takes minutes."""
        remarks: list[str] = []

        def show(event: events.Event) -> None:
            if isinstance(event, events.Notice):
                remarks.append(event.text)
            if isinstance(event, events.Progress):
                count = f": {event.done} of {event.total}" if event.total else "..."
                self.pages.say(" ".join([*remarks[-2:], event.stage.capitalize() + count]))
                self.display()

        try:
            self.project.look()
            work(show)
        except (NbtrainError, OSError, KeyboardInterrupt) as error:
            self.pages.say(str(error) or "Stopped.", is_error=True)
        self.refresh()

    def _caption(self, listener: events.Listener) -> None:
        written = nbtrain.caption(self.project.job(), listener)
        self.pages.say(f"A model wrote {counted(len(written), 'caption')}. Read them, and mend what is wrong.")

    def _audit(self, listener: events.Listener) -> None:
        self.pages.show_audit(auditing.measured(self._resolved(), listener))

    def _mask(self, listener: events.Listener) -> None:
        resolved = self._resolved()
        photos = [replace(photo, has_auto_mask=True) for photo in resolved.data.photos]
        masking.find_missing(resolved.job, photos, listener)
        self.pages.change("What is tinted counts for less in training. Click a photo to mend its mask.", masks="auto")

    def _resolved(self) -> Resolved:
        resolved = self.project.resolved
        if not resolved:
            raise UserError("Mend the setting that is marked in red first.")
        return resolved

    def _store(self, files: Files) -> None:
        if self.pages.filter == "audit":  # which would hide the new photos
            self.pages.show(filter="all")
        try:
            self.pages.say(self.project.receive(files, seconds=0))
        except (NbtrainError, OSError) as error:
            self.pages.say(str(error), is_error=True)
        self.refresh()
