"""`StoragePanel`: see what a project and the caches take on the disk, and free some of it."""

from __future__ import annotations

from nbtrain import Run
from nbtrain.kernel import cleaning
from nbtrain_widgets import parts
from nbtrain_widgets.panels.panel import Panel


class StoragePanel(Panel):
    """Show what all attempts and the caches take, and free what can be made again, as `nbtrain.clean` does."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.show = self.action("Show disk use", lambda: self._clean(dry_run=True), primary=False)
        self.free = self.action("Free what can be made again", lambda: self._clean(dry_run=False), primary=False)
        self.lay_out(parts.row(self.show, self.free))
        self.children = tuple(child for child in self.children if child not in (self.attempt_row, self.note))

    def _clean(self, dry_run: bool) -> str:
        return cleaning.clean(self.attempts, dry_run)._repr_html_()
