"""`GalleryPicker`: the pictures that would be published, each with a box that says whether it goes."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from nbtrain import NbtrainError
from nbtrain.core import pictures
from nbtrain.publishing.gallery import Gallery
from nbtrain.publishing.gallery_choice import GalleryChoice
from nbtrain_widgets import parts
from nbtrain_widgets.panels.panel import Panel


class GalleryPicker(widgets.Box):
    """A tick is stored in the panel's run at once. The panel then says `after_a_change`."""

    def __init__(self, panel: Panel, after_a_change: str) -> None:
        super().__init__(layout={"flex_flow": "row wrap"})
        self.panel = panel
        self.after_a_change = after_a_change
        self.ticks: dict[Path, Any] = {}

    def ticked(self) -> list[Path]:
        """Return the pictures that are ticked."""
        return [file for file, tick in self.ticks.items() if tick.value]

    def offer(self, gallery: Gallery, left_out: Gallery) -> None:
        """Show these pictures in place of any others."""
        self.ticks = {}
        tiles = []
        for file, prompt in sorted((gallery | left_out).items()):
            tick = widgets.Checkbox(
                file in gallery, description="in the gallery", indent=False, layout={"width": "160px"}
            )
            tick.observe(functools.partial(self._remember_tick, file), "value")
            self.ticks[file] = tick
            figure = widgets.HTML(pictures.html_figure(pictures.load(file), prompt, 160))
            tiles.append(widgets.VBox([tick, figure]))
        self.children = tiles

    def _remember_tick(self, file: Path, change: dict[str, Any]) -> None:
        self.panel.result.value = parts.text(self.after_a_change)
        try:
            choice = GalleryChoice.load(self.panel.run.path)
            choice.set_ticked(file, change["new"])
            choice.save()
        except (NbtrainError, OSError) as error:
            self.panel.status.value = parts.text(f"This choice holds only in this panel. {error}", parts.RED)
