"""`Receiver`: the kernel's half of `static/uploader.js`."""

from __future__ import annotations

import base64
from collections.abc import Callable
from pathlib import Path

from nbtrain import UserError
from nbtrain.projects.upload_batch import Batch
from nbtrain_widgets.bridge import Handlers

Files = list[tuple[str, Path]]
"""Each file's name, and where its bytes are for as long as the call lasts."""


class Receiver:
    """Collects the pieces of uploads, and hands each upload to `take` once it is whole."""

    def __init__(self, take: Callable[[Files], None]) -> None:
        self.take = take
        self._batches: dict[str, Batch] = {}

    @property
    def handlers(self) -> Handlers:
        """The requests of an upload, for a `Bridge`."""
        return {"begin": self._begin, "piece": self._add, "end": self._end, "cancel": self._cancel}

    def receive(self, files: dict[str, bytes]) -> None:
        """Take whole files, as if they had been uploaded."""
        batch = Batch([(name, len(content)) for name, content in files.items()])
        with batch.scratch:
            for content in files.values():
                batch.add(batch.received, content)
            self.take(batch.files())

    def _begin(self, batch: str, files: list[tuple[str, int]]) -> None:
        self._batches[batch] = Batch([(name, size) for name, size in files])

    def _add(self, batch: str, offset: int, data: str) -> None:
        self._begun(batch).add(offset, base64.b64decode(data))

    def _end(self, batch: str) -> None:
        try:
            self.take(self._begun(batch).files())
        finally:
            self._cancel(batch)

    def _cancel(self, batch: str) -> None:
        if batch in self._batches:
            self._batches.pop(batch).scratch.cleanup()

    def _begun(self, batch: str) -> Batch:
        if batch not in self._batches:
            raise UserError("The upload broke off, and nothing was added. Upload it again.")
        return self._batches[batch]
