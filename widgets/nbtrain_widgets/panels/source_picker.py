"""`SourcePicker`: the picture that a sample starts from, uploaded or named."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import ipywidgets as widgets

from nbtrain import UserError
from nbtrain.core import pictures
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.data.images.source_picture import read_source
from nbtrain.projects.uploads import safe_name
from nbtrain_widgets import parts
from nbtrain_widgets.bridge import Bridge
from nbtrain_widgets.receiver import Files, Receiver


class SourcePicker(widgets.VBox):
    """An upload becomes a file, so that the box always says which picture is meant."""

    def __init__(self) -> None:
        self.path = widgets.Text(placeholder="or a file's path", continuous_update=False, layout={"width": "300px"})
        self.path.observe(lambda _: self._show(), "value")
        self.receiver = Receiver(self._keep)
        self.upload = Bridge(["uploader.js", "source_upload.js"], self.receiver.handlers)
        self.shown = widgets.HTML()
        self._uploads: tempfile.TemporaryDirectory[str] | None = None
        self.heading = widgets.HTML()
        self.name("")
        super().__init__([self.heading, parts.row(self.upload, self.path), self.shown])
        self.add_class("nbtrain-source")

    def name(self, heading: str) -> None:
        """Say which of several sources this is. An empty heading is hidden."""
        self.heading.value = parts.text(heading, small=True)
        parts.show(self.heading, heading)

    def chosen(self) -> str:
        """Return the source's path. Raises `UserError` if there is none yet."""
        if not self.path.value.strip():
            raise UserError("Upload the picture to start from, or type its path.")
        return str(self.path.value)

    def _keep(self, files: Files) -> None:
        if len(files) != 1:
            raise UserError(f"That is {len(files)} files. Upload one picture.")
        [(name, received)] = files
        with explaining_full_disk("the upload"):
            self._uploads = self._uploads or tempfile.TemporaryDirectory(prefix="nbtrain-source-")
            file = Path(tempfile.mkdtemp(dir=self._uploads.name), safe_name(name).name)
            shutil.move(received, file)
        self.path.value = str(file)

    def _show(self) -> None:
        self.shown.value = ""
        try:
            parts.wipe_tokens(self.path)
            if self.path.value.strip():
                picture = read_source(self.path.value)
                self.shown.value = pictures.html_figure(picture.image, "{}x{}".format(*picture.size), 128)
        except UserError as error:
            self.shown.value = parts.text(str(error), parts.RED)
