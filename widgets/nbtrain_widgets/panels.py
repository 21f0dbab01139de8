"""Panels for a trained run. Each is a thin layer over one of `Run`'s methods, and does nothing until it is clicked."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import ipywidgets as widgets

import nbtrain
from nbtrain import NbtrainError, Run
from nbtrain.core import pictures
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.files import scratch_beside
from nbtrain.models.header import copy_without
from nbtrain.publishing.caveats import caveats
from nbtrain.publishing.gallery import Gallery, publishable_previews
from nbtrain.publishing.gallery_choice import GalleryChoice
from nbtrain.publishing.hub_upload import private_keys
from nbtrain.runs import safe_files
from nbtrain_widgets import parts, saving
from nbtrain_widgets.panel import Panel
from nbtrain_widgets.source_picker import SourcePicker


def _labelled(label: str, control: Any, width: str = "70px") -> Any:
    control.layout.width = width
    return widgets.HBox([widgets.Label(label), control], layout={"margin": "0 12px 0 0"})


class SamplePanel(Panel):
    """Try prompts on any kept step."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.prompt = widgets.Text(run.job.instruction or "")
        self.negative = widgets.Text(placeholder="optional")
        self.numbers = {
            "count": widgets.IntText(4),
            "seed": widgets.IntText(0),
            "steps": widgets.IntText(run.job.sample_steps),
            "guidance": widgets.FloatText(run.job.guidance),
            "strength": widgets.FloatText(1.0),
        }
        self.size = widgets.IntText(run.record.resolution, step=8)
        self.base = widgets.Checkbox(False, description="base model", indent=False, layout={"width": "120px"})
        self.turbo = widgets.Checkbox(False, description="Turbo", indent=False, layout={"width": "80px"})
        self.turbo.observe(lambda _: self._use_usual_steps(), "value")
        self.source = SourcePicker()
        self._offer_what_applies()
        self.draw = self.action("Draw", self._draw)
        self.lay_out(
            parts.row(_labelled("Prompt", self.prompt, "380px"), _labelled("Negative prompt", self.negative, "160px")),
            self.source,
            parts.row(*(_labelled(name, control) for name, control in (self.numbers | {"size": self.size}).items())),
            parts.row(self.draw, self.step, self.base, self.turbo),
        )

    def follow_attempt(self, earlier: Run) -> None:
        """Move the prompt and the size to the new attempt's, unless the user has changed them."""
        if self.prompt.value == (earlier.job.instruction or ""):
            self.prompt.value = self.run.job.instruction or ""
        if self.size.value == earlier.record.resolution:
            self.size.value = self.run.record.resolution
        self._offer_what_applies()

    def _offer_what_applies(self) -> None:
        parts.show(self.source, self.run.job.objective.takes_source)
        has_turbo = FAMILIES[self.run.record.base.family].turbo is not None
        parts.show(self.turbo, has_turbo)
        if not has_turbo:
            self.turbo.value = False

    def _use_usual_steps(self) -> None:
        turbo = FAMILIES[self.run.record.base.family].turbo
        job = self.run.job
        if turbo and self.turbo.value:
            job = job.replace(**turbo.defaults)
        self.numbers["steps"].value = job.sample_steps
        self.numbers["guidance"].value = job.guidance

    def _draw(self) -> str:
        numbers = {name: control.value for name, control in self.numbers.items()}
        choices = {
            "step": self.step.value,
            "base": self.base.value,
            "negative_prompt": self.negative.value or None,
            "size": self.size.value,
            "turbo": self.turbo.value,
        }
        if self.run.job.objective.takes_source:
            choices["source"] = self.source.chosen()
            if self.size.value == self.run.record.resolution:
                choices["size"] = None  # the source decides
        return self.run.sample(self.prompt.value, **numbers, **choices, on_event=self.listen)._repr_html_()


class CheckpointPanel(Panel):
    """The base model and each kept step side by side, with the recommended one marked."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.prompts = widgets.Textarea(
            placeholder="Prompts, one on each line; default: the job's", layout={"width": "380px"}
        )
        self.compare = self.action("Compare steps", self._draw_grid, primary=False)
        self.recommend = self.action("Score and recommend", self._recommend)
        self.compare_attempts = self.action("Compare attempts", self._draw_attempts, primary=False)
        self.attempt_row.children += (self.compare_attempts,)
        self.lay_out(parts.row(self.prompts, self.recommend, self.compare))

    def _typed_prompts(self) -> list[str]:
        return [line for line in self.prompts.value.splitlines() if line.strip()]

    def _draw_grid(self) -> str:
        grid = self.run.compare(self._typed_prompts(), on_event=self.listen)
        return f'<img alt="checkpoints side by side" style="max-width:100%" src="{pictures.data_url(grid)}">'

    def _draw_attempts(self) -> str:
        comparison = nbtrain.compare(self.run, self._typed_prompts() or None, score=False, on_event=self.listen)
        return comparison._repr_html_()

    def _recommend(self) -> str:
        return self.run.score(on_event=self.listen)._repr_html_() + self._draw_grid()


class DownloadPanel(Panel):
    """Save the LoRA, or a full model as one file, on the computer that runs the browser."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.download = self.action("Download", self._download)
        self.lay_out(parts.row(self.download, self.step))

    def _download(self) -> str:
        layout = self.run.job.training_method.file_layout
        file = self.run.export(self.step.value, layout, self.listen)
        if layout == "lora":
            file = self._without_captions(file)
        where = parts.text(f"The file is {file} ({file.stat().st_size / 1e6:.1f} MB).", small=True)
        return saving.offer(file) + where + parts.text("\n".join(caveats(self.run.record, layout)), parts.AMBER)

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


class PushPanel(Panel):
    """Upload to the Hub. There is no field for a token, since a widget's state can be saved with the notebook."""

    def __init__(self, run: Run) -> None:
        self.gallery = widgets.Box(layout={"flex_flow": "row wrap"})
        self.ticks: dict[Path, Any] = {}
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
            parts.row(_labelled("Repo", self.repo, "240px"), self.step, self.public, self.overwrite),
            parts.row(self.preview, self.push),
        )
        self.children += (self.gallery,)

    def clear(self) -> None:
        """Remove the last result and its gallery."""
        super().clear()
        self._offer({}, {})
        self.is_showing_gallery = False

    def _preview(self) -> str:
        return self._run_push(dry_run=True, gallery=None)

    def _push(self) -> str:
        ticked = None
        if self.is_showing_gallery:
            ticked = [file for file, tick in self.ticks.items() if tick.value]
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
        self._offer(pushed.gallery, pushed.left_out)
        self.is_showing_gallery = True
        return parts.text(pushed.describe())

    def _withdraw_overwrite(self) -> None:
        """Untick the box, which holds for one push to one repo."""
        self.overwrite.value = False

    def _offer(self, gallery: Gallery, left_out: Gallery) -> None:
        """Show each picture with a box that says whether it goes."""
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
        self.gallery.children = tiles

    def _remember_tick(self, file: Path, change: dict[str, Any]) -> None:
        self.result.value = parts.text('The gallery has changed. "Show what would go" lists the files again.')
        try:
            choice = GalleryChoice.load(self.run.path)
            choice.set_ticked(file, change["new"])
            choice.save()
        except (NbtrainError, OSError) as error:
            self.status.value = parts.text(f"This choice holds only in this panel. {error}", parts.RED)
