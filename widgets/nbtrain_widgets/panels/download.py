"""`DownloadPanel`: hand a run's weights to the browser."""

from __future__ import annotations

from pathlib import Path

from nbtrain import Run
from nbtrain.core.files import scratch_beside
from nbtrain.loras.embeddings import embedding_beside
from nbtrain.models.header import copy_without
from nbtrain.publishing.caveats import caveats
from nbtrain.publishing.gallery import publishable_previews
from nbtrain.publishing.hub_upload import private_keys
from nbtrain.runs import safe_files
from nbtrain_widgets import parts
from nbtrain_widgets.panels import saving
from nbtrain_widgets.panels.panel import Panel


class DownloadPanel(Panel):
    """Save the LoRA, or a full model as one file, on the computer that runs the browser."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.download = self.action("Download", self._download)
        self.lay_out(parts.row(self.download, self.step))

    def _download(self) -> str:
        layout = self.run.job.training_method.file_layout
        file = self.run.export(self.step.value, layout, self.listen)
        embedding = embedding_beside(file)
        if layout == "lora":
            file = self._without_captions(file)
        offers = saving.offer(file)
        if embedding.exists():
            offers += saving.offer(embedding)
        where = parts.text(f"The file is {file} ({file.stat().st_size / 1e6:.1f} MB).", small=True)
        return offers + where + parts.text("\n".join(caveats(self.run.record, layout)), parts.AMBER)

    def _without_captions(self, lora: Path) -> Path:
        """Return the LoRA, or a clean copy if it holds tags that the job does not ask for, or a caption's preview."""
        run = self.run
        private = private_keys(lora, run.job.tags_in_file, publishable_previews(run.path, run.record))
        if not private:
            return lora
        copy = run.path / "downloads" / lora.name
        with scratch_beside(copy) as scratch:
            copy_without(lora, scratch, private)
            return safe_files.copy_beside(scratch, copy)
