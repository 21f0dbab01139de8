"""The form's thumbnail grid: the real crops, their warnings, and captions that can be edited."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

import nbtrain
from nbtrain.core import pictures
from nbtrain.core.errors import listing
from nbtrain.core.job import POLICIES
from nbtrain.core.text import counted
from nbtrain.data.photos import Photo
from nbtrain.data.report import Report
from nbtrain_widgets import parts

PAGE = 12


class PhotoGrid(widgets.VBox):
    def __init__(self, edit_caption: Callable[[str, str], None]) -> None:
        self.edit_caption = edit_caption
        self.report: Report | None = None
        self.checked: dict[str, Any] | None = None
        self.problem, self.start = "", 0
        self.status, self.tiles = widgets.HTML(), widgets.Box(layout={"flex_flow": "row wrap"})
        self.more = parts.button("Next photos", self._turn_page)
        super().__init__([self.status, self.tiles, parts.row(self.more)])
        self._render()

    @property
    def count(self) -> int:
        return len(self.report.photos) if self.report else 0

    def display(self, job: nbtrain.Job, force: bool = False) -> None:
        shown = job.model_dump(include=set(POLICIES.where(lambda policy: policy.photos)))
        if shown == self.checked and not force:
            return
        self.checked, self.report, self.problem = shown, None, ""
        self.status.value = parts.text("Reading the photos...", parts.GREY)
        try:
            self.report = nbtrain.check(job)
        except nbtrain.UserError as error:
            self.problem = str(error)
        self._render()

    def clear(self) -> None:
        self.checked, self.report, self.problem = None, None, ""
        self._render()

    def _turn_page(self) -> None:
        self.start += PAGE
        self._render()

    def _render(self) -> None:
        self.start = self.start if self.start < self.count else 0
        old, report = self.tiles.children, self.report
        photos = report.photos[self.start : self.start + PAGE] if report else []
        remarks = defaultdict(list)
        for file, remark in report.warnings if report else []:
            remarks[file].append(remark)
        self.tiles.children = tuple(
            self._tile(report, photo, remarks.pop(photo.file, [])) for photo in photos if report
        )
        for tile in old:
            for widget in (*tile.children, tile):
                widget.close()
        others = [f"{file}: {remark}" for file in remarks for remark in remarks[file]]
        others += [f"{file}: skipped, {reason}" for file, reason in (report.skipped if report else [])]
        heading = f"{counted(self.count, 'photo')}, as the model will see them." if report else ""
        self.status.value = parts.text(heading) + parts.text(
            listing("Also:", others, most=6) if others else "", parts.AMBER, small=True
        )
        parts.show(self.more, self.count > PAGE)

    def _tile(self, report: Report, photo: Photo, remarks: list[str]) -> Any:
        picture = widgets.HTML(pictures.html_grid([(report.crop(photo), photo.file)], 140))
        caption = widgets.Textarea(photo.caption, rows=2, continuous_update=False, layout={"width": "140px"})
        caption.observe(lambda change: self.edit_caption(photo.file, change["new"]), "value")
        warning = widgets.HTML(parts.text("; ".join(remarks), parts.AMBER, small=True))
        return widgets.VBox([picture, caption, warning], layout={"width": "150px"})
