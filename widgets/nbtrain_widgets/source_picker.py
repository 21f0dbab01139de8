"""`SourcePicker`: the picture that a sample starts from, uploaded or named."""

from __future__ import annotations

import tempfile
from pathlib import Path

import ipywidgets as widgets

from nbtrain import UserError
from nbtrain.core import pictures
from nbtrain.data.source_picture import read_source
from nbtrain.projects.uploads import safe_name
from nbtrain_widgets import parts


class SourcePicker(widgets.VBox):
    """An upload becomes a file, so that the box always says which picture is meant."""

    def __init__(self) -> None:
        self.path = widgets.Text(placeholder="or a file's path", continuous_update=False, layout={"width": "300px"})
        self.path.observe(lambda _: self._show(), "value")
        self.upload, self.shown = parts.Upload("Upload a source", self.receive, multiple=False), widgets.HTML()
        self._uploads: tempfile.TemporaryDirectory[str] | None = None
        super().__init__([parts.row(self.upload, self.path), self.shown])
        self.add_class("nbtrain-source")

    def chosen(self) -> str:
        if not self.path.value.strip():
            raise UserError("Upload the picture to start from, or type its path.")
        return str(self.path.value)

    def receive(self, files: dict[str, bytes]) -> None:
        name, content = next(iter(files.items()), ("", b""))
        if not content:
            self.path.value = ""
            said = "The upload arrived empty, as happens above about 10 MB. Type the file's path, or scale it down."
            self.shown.value = parts.text(said, parts.RED)
            return
        self._uploads = self._uploads or tempfile.TemporaryDirectory(prefix="nbtrain-source-")
        file = Path(tempfile.mkdtemp(dir=self._uploads.name), safe_name(name).name)
        file.write_bytes(content)
        self.path.value = str(file)

    def _show(self) -> None:
        try:
            parts.wipe_tokens(self.path)
            picture = read_source(self.path.value) if self.path.value.strip() else None
            self.shown.value = (
                pictures.html_figure(picture.image, "{}x{}".format(*picture.size), 128) if picture else ""
            )
        except UserError as error:
            self.shown.value = parts.text(str(error), parts.RED)
