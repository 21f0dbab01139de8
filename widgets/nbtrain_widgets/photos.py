"""`PhotoManager`: the form's uploader and grid. It passes what its two faces ask for on to the project."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

import nbtrain
from nbtrain import NbtrainError, UserError, events
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import counted
from nbtrain.data.trees import CAPTION_SUFFIXES
from nbtrain.kernel import masking
from nbtrain.projects.pages import Pages
from nbtrain.projects.project import Project
from nbtrain.projects.uploads import Batch
from nbtrain_widgets import parts
from nbtrain_widgets.plain_grid import PlainGrid
from nbtrain_widgets.rich_grid import RichGrid


class PhotoManager(widgets.VBox):
    """The plain grid shows until the rich one's style sheet has loaded, which hides it. That needs no kernel."""

    def __init__(self, project: Project, on_change: Callable[[bool], None]) -> None:
        """`on_change` is told whether more than captions may have changed."""
        self.project, self.pages, self.on_change = project, Pages(project), on_change
        self.batches: dict[str, Batch] = {}
        self.rich, self.plain = RichGrid(), PlainGrid(self.act, self.receive)
        self.rich.on_msg(lambda _widget, message, _buffers: self._on_message(message))
        self.is_rich = False
        super().__init__([parts.apart(self.rich).add_class("nbtrain-rich"), self.plain.add_class("nbtrain-plain")])

    def display(self) -> None:
        view = self.pages.view()
        self.rich.display(view)
        if not self.is_rich:
            self.plain.display(view)

    def act(self, action: str, **arguments: Any) -> None:
        if action in ("caption", "mask"):
            self._run_model(self._caption if action == "caption" else self._mask)
            return
        pages = self.pages
        actions: dict[str, Callable[..., None]] = {
            "show": pages.show,
            "edit": pages.edit,
            "remove": pages.remove,
            "restore": pages.restore,
            "replace": pages.replace,
            "undo": pages.undo,
            "crop": lambda: pages.change("The photos are cropped to their subject.", crop_to_subject=True),
        }
        with self.project.settings.lock:
            try:
                refuse_tokens({"What you typed": arguments})
                if action == "show":
                    self.project.look()
                self.project.settings.note = ""
                actions[action](**arguments)
                if self.project.settings.note:
                    pages.say(self.project.settings.note, is_error=True)
            except (NbtrainError, OSError) as error:
                pages.say(str(error), is_error=True)
            self.on_change(action in ("remove", "restore", "undo", "crop"))

    def receive(self, files: dict[str, bytes]) -> None:
        """Whole files, as the plain button gives them."""

        def as_batch() -> Batch:
            if not files or not all(content or name.endswith(CAPTION_SUFFIXES) for name, content in files.items()):
                raise UserError(
                    "The upload arrived empty, as happens with this button above about 10 MB. Upload fewer at a time,"
                    f" or put the files in {self.project.photos}."
                )
            batch = Batch([(name, len(content)) for name, content in files.items()])
            for index, content in enumerate(files.values()):
                batch.add(index, 0, content)
            return batch

        self._store(as_batch)

    def _run_model(self, work: Callable[[events.Listener], None]) -> None:
        """Without the project's lock, since it takes minutes."""
        remarks: list[str] = []

        def show(event: events.Event) -> None:
            remarks.extend([event.text] if isinstance(event, events.Notice) else [])
            if isinstance(event, events.Progress):
                count = f": {event.done} of {event.total}" if event.total else "..."
                self.pages.say(" ".join([*remarks[-2:], event.stage.capitalize() + count]))
                self.display()

        try:
            work(show)
        except (NbtrainError, OSError, KeyboardInterrupt) as error:
            self.pages.say(str(error) or "Stopped.", is_error=True)
        self.on_change(True)

    def _caption(self, listener: events.Listener) -> None:
        written = nbtrain.caption(self.project.job(), listener)
        self.pages.say(f"A model wrote {counted(len(written), 'caption')}. Read them, and mend what is wrong.")

    def _mask(self, listener: events.Listener) -> None:
        resolved = self.project.resolved
        if not resolved:
            raise UserError("Mend the setting that is marked in red first.")
        photos = [replace(photo, has_auto_mask=True) for photo in resolved.data.photos]
        masking.find_missing(resolved.job, photos, listener)
        self.pages.change("What is tinted counts for less in training. Check that the subject is whole.", masks="auto")

    def _store(self, get_batch: Callable[[], Batch]) -> None:
        try:
            batch = get_batch()
            with batch.scratch:
                self.pages.say(self.project.receive(batch.files()))
        except (NbtrainError, OSError) as error:
            self.pages.say(str(error), is_error=True)
        self.on_change(True)

    def _on_message(self, message: dict[str, Any]) -> None:
        kind, request = message.pop("kind"), message.pop("id")
        error = ""
        try:
            if kind == "hello":
                self.is_rich = True
            elif kind == "look":
                self.on_change(True)
            elif kind in ("begin", "piece", "end", "cancel"):
                self._upload(kind, **message)
            else:
                self.act(kind, **message)
        except (NbtrainError, OSError) as problem:
            error = str(problem)
        finally:
            self.rich.send({"id": request, "error": error})

    def _upload(self, kind: str, batch: str, files: Any = (), index: int = 0, offset: int = 0, data: str = "") -> None:
        if kind == "begin":
            self.batches[batch] = Batch([(name, size) for name, size in files])
        elif batch not in self.batches:
            raise UserError("The upload broke off, and nothing was added. Upload it again.")
        elif kind == "piece":
            self.batches[batch].add(index, offset, base64.b64decode(data))
        elif kind == "end":
            self._store(lambda: self.batches.pop(batch))
        else:
            self.batches.pop(batch).scratch.cleanup()
