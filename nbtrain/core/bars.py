"""Progress bars. In a notebook they are plain text, since a widget reads "model not found" once its kernel is gone."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

from nbtrain.core import hosts


class Bar(tqdm):  # type: ignore[type-arg]
    """A tqdm progress bar that updates one line of a cell's output when it runs in a notebook."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # the Hub client passes this, and tqdm does not accept it
        if hosts.in_notebook():
            options.update(file=_CellLine(), ncols=100, ascii=False, position=0)
        super().__init__(*arguments, **options)


def say(text: str) -> None:
    """Print a line without breaking the progress bars that are on screen."""
    Bar.write(text, file=sys.stdout if hosts.in_notebook() else sys.stderr)


class _CellLine:
    """A file-like object whose writes replace one line of a cell's output."""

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
