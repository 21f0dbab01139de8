"""`PushPanel`: upload a run to the Hub."""

from __future__ import annotations

from pathlib import Path

import ipywidgets as widgets

from nbtrain import Run
from nbtrain_widgets import parts
from nbtrain_widgets.panels.gallery_picker import GalleryPicker
from nbtrain_widgets.panels.panel import Panel


class PushPanel(Panel):
    """Upload to the Hub. There is no field for a token, since a widget's state can be saved with the notebook."""

    def __init__(self, run: Run) -> None:
        self.gallery = GalleryPicker(self, 'The gallery has changed. "Show what would go" lists the files again.')
        self.is_showing_gallery = False
        super().__init__(run)
        self.repo = widgets.Text(run.job.hub_repo or "", placeholder="your-name/my-lora")
        self.public = widgets.Checkbox(False, description="public", indent=False, layout={"width": "80px"})
        self.overwrite = widgets.Checkbox(
            False, description="overwrite files that nbtrain did not write", indent=False, layout={"width": "auto"}
        )
        self.repo.observe(lambda _: self._withdraw_overwrite(), "value")
        self.preview = self.action("Show what would go", self._preview, primary=False)
        self.push = self.action("Push", self._push)
        self.lay_out(
            parts.row(parts.labelled("Repo", self.repo, "240px"), self.step, self.public, self.overwrite),
            parts.row(self.preview, self.push),
        )
        self.children += (self.gallery,)

    def clear(self) -> None:
        """Remove the last result and its gallery."""
        super().clear()
        self.gallery.offer({}, {})
        self.is_showing_gallery = False

    def _preview(self) -> str:
        return self._run_push(dry_run=True, gallery=None)

    def _push(self) -> str:
        ticked = None
        if self.is_showing_gallery:
            ticked = self.gallery.ticked()
        result = self._run_push(dry_run=False, gallery=ticked)
        self._withdraw_overwrite()
        return result

    def _run_push(self, dry_run: bool, gallery: list[Path] | None) -> str:
        pushed = self.run.push(
            self.repo.value,
            self.public.value,
            step=self.step.value,
            dry_run=dry_run,
            gallery=gallery,
            on_event=self.listen,
            overwrite=self.overwrite.value,
        )
        self.gallery.offer(pushed.gallery, pushed.left_out)
        self.is_showing_gallery = True
        return parts.text(pushed.describe())

    def _withdraw_overwrite(self) -> None:
        """Untick the box, which holds for one push to one repo."""
        self.overwrite.value = False
