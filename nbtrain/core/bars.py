"""Progress bars. In a notebook they are plain text, since a widget reads "model not found" once its kernel is gone."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

from nbtrain.core import hosts


class Bar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # the Hub client's own
        if hosts.in_notebook():
            options.update(file=_CellLine(), ncols=100, ascii=False, position=0)
        super().__init__(*arguments, **options)


def say(text: str) -> None:
    """A line that leaves the bars whole."""
    Bar.write(text, file=sys.stdout if hosts.in_notebook() else sys.stderr)


class _CellLine:
    """An output that each write replaces."""

    def __init__(self) -> None:
        self.handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        if not text.strip():
            return
        if self.handle is None:
            self.handle = display({"text/plain": text.strip()}, raw=True, display_id=True)
        else:
            self.handle.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        pass
