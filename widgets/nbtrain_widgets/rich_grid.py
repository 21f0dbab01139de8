"""The uploader and grid as an anywidget. Its front end is in `static`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import anywidget
import traitlets

from nbtrain.projects.pages import FILTERS

_STATIC = Path(__file__).with_name("static")


class RichGrid(anywidget.AnyWidget):
    # Joined, since a widget's code cannot import a file beside it.
    _esm = "\n".join((_STATIC / f"{name}.js").read_text(encoding="utf-8") for name in ("kernel", "uploader", "grid"))
    _css = (_STATIC / "form.css").read_text(encoding="utf-8")

    page: Any = traitlets.Dict().tag(sync=True)
    pictures: Any = traitlets.Dict().tag(sync=True)
    """Apart from `page`, so that an edit does not send them again."""
    filters: Any = traitlets.Dict(FILTERS).tag(sync=True)
    calls = traitlets.Int(0).tag(sync=True)
    """Each time that this rises, the form scrolls into view."""

    def display(self, view: dict[str, Any]) -> None:
        with self.hold_sync():
            self.pictures = {tile["key"]: tile["picture"] for tile in view["tiles"]}
            self.page = view | {"tiles": [tile | {"picture": None} for tile in view["tiles"]]}
