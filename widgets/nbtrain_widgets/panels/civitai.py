"""`CivitaiPanel`: write a LoRA's folder and zip for Civitai."""

from __future__ import annotations

from contextlib import suppress

import ipywidgets as widgets

from nbtrain import Run, UserError
from nbtrain.publishing.listing import Listing
from nbtrain_widgets import parts
from nbtrain_widgets.panels import saving
from nbtrain_widgets.panels.gallery_picker import GalleryPicker
from nbtrain_widgets.panels.panel import Panel


class CivitaiPanel(Panel):
    """Write the LoRA, samples that link to it and a description, and offer them as a zip. Nothing is uploaded."""

    def __init__(self, run: Run) -> None:
        self.gallery = GalleryPicker(self, 'The pictures have changed. Click "Export for Civitai" again.')
        super().__init__(run)
        self.title = widgets.Text()
        self.author = widgets.Text(placeholder="optional")
        self.licence = widgets.Text(placeholder="optional")
        self.description = widgets.Textarea(
            placeholder="Your own words. The trigger word and the settings are added.", layout={"width": "620px"}
        )
        self._shown = Listing()
        self._fill_in()
        self.export = self.action("Export for Civitai", self._export)
        self.lay_out(
            parts.row(
                parts.labelled("Title", self.title, "200px"),
                parts.labelled("Author", self.author, "130px"),
                parts.labelled("Licence", self.licence, "170px"),
            ),
            self.description,
            parts.row(self.export, self.step),
        )
        self.children += (self.gallery,)

    def follow_attempt(self, earlier: Run) -> None:
        """Show the new attempt's words, where the user has typed none."""
        self._fill_in()

    def clear(self) -> None:
        """Remove the last result and its pictures."""
        super().clear()
        self.gallery.offer({}, {})

    def _boxes(self) -> dict[str, widgets.Text | widgets.Textarea]:
        return {"title": self.title, "author": self.author, "licence": self.licence, "description": self.description}

    def _fill_in(self) -> None:
        with suppress(UserError):  # the export says what is wrong with the stored words
            listing = Listing.load(self.run.path, self.run.record)
            for name, box in self._boxes().items():
                if box.value == getattr(self._shown, name):
                    box.value = getattr(listing, name)
            self._shown = listing

    def _export(self) -> str:
        words = {name: box.value for name, box in self._boxes().items()}
        kit = self.run.export_civitai(self.step.value, **words, on_event=self.listen)
        self.gallery.offer(kit.gallery, kit.left_out)
        return saving.offer(kit.zip) + parts.text(repr(kit), small=True) + parts.text(f"\n{kit.description}")
