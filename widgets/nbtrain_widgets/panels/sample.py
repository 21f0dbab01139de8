"""`SamplePanel`: try prompts on a run."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

import ipywidgets as widgets

from nbtrain import Run
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.kernel.sampling.sampler import USUAL_DENOISE
from nbtrain.settings.field_types import as_list
from nbtrain.settings.samplers import FLOW_SAMPLER, SAMPLERS
from nbtrain_widgets import parts
from nbtrain_widgets.panels.panel import Panel
from nbtrain_widgets.panels.source_picker import SourcePicker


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
        self.references = widgets.VBox()
        """A picker for each further source."""
        self.sampler = widgets.Dropdown()
        self.hires = widgets.BoundedFloatText(1.0, min=1, max=4, step=0.25)
        self.denoise = widgets.BoundedFloatText(USUAL_DENOISE, min=0.05, max=1, step=0.05)
        self.image: SourcePicker | None = None
        self.more = parts.Fold("Sampler, second pass, and picture to picture", self._build_more)
        for box in (self.prompt, self.negative):
            box.add_class("nbtrain-submits")
        self._offer_what_applies()
        self.draw = self.action("Draw", self._draw)
        self.lay_out(
            parts.row(
                parts.labelled("Prompt", self.prompt, "380px"),
                parts.labelled("Negative prompt", self.negative, "160px"),
            ),
            self.source,
            self.references,
            parts.row(
                *(parts.labelled(name, control) for name, control in (self.numbers | {"size": self.size}).items())
            ),
            self.more,
            parts.row(self.draw, self.step, self.base, self.turbo),
        )

    def follow_attempt(self, earlier: Run) -> None:
        """Move the prompt and the size to the new attempt's, unless the user has changed them."""
        if self.prompt.value == (earlier.job.instruction or ""):
            self.prompt.value = self.run.job.instruction or ""
        if self.size.value == earlier.record.resolution:
            self.size.value = self.run.record.resolution
        self._offer_what_applies()

    def _build_more(self) -> list[widgets.Widget]:
        self.image = SourcePicker()
        return [
            parts.row(
                parts.labelled("sampler", self.sampler, "190px"),
                parts.labelled("enlarge by", self.hires),
                parts.labelled("denoise", self.denoise),
            ),
            widgets.HTML(parts.text("To redraw a picture, give it here. denoise says how much changes.", small=True)),
            self.image,
        ]

    def _offer_what_applies(self) -> None:
        names = list(SAMPLERS)
        if self.run.record.base.prediction_type == "flow":
            names = [FLOW_SAMPLER]
        self.sampler.options = [(SAMPLERS[name].label, name) for name in names]
        self.sampler.value = self.run.job.sampler
        parts.show(self.more, not self.run.job.objective.takes_source)
        parts.show(self.source, self.run.job.objective.takes_source)
        self._offer_references()
        spec = FAMILIES[self.run.record.base.family]
        has_turbo = spec.turbo is not None and not spec.names_turbo(self.run.job.model)
        parts.show(self.turbo, has_turbo)
        if not has_turbo:
            self.turbo.value = False

    def _offer_references(self) -> None:
        """Show a picker for each of the run's further sources, and keep what was chosen in those that stay."""
        job = self.run.job
        pickers = list(self.references.children[: len(job.further_sources)])
        while len(pickers) < len(job.further_sources):
            pickers.append(SourcePicker())
        self.references.children = pickers
        self.source.name("")
        if pickers:
            for number, (picker, place) in enumerate(
                zip([self.source, *pickers], as_list(job.sources), strict=True), 1
            ):
                picker.name(f"Source {number}: {PurePath(place).name}")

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
            "sampler": self.sampler.value,
        }
        if self.run.job.objective.takes_source:
            choices["source"] = [picker.chosen() for picker in (self.source, *self.references.children)]
            if self.size.value == self.run.record.resolution:
                choices["size"] = None  # the source decides
        else:
            choices |= self._redrawing()
        return self.run.sample(self.prompt.value, **numbers, **choices, on_event=self.listen)._repr_html_()

    def _redrawing(self) -> dict[str, Any]:
        """Return the arguments for a second pass and for picture to picture, if either is asked for."""
        choices: dict[str, Any] = {}
        if self.hires.value > 1:
            choices["hires"] = self.hires.value
        if self.image and self.image.path.value.strip():
            choices["image"] = self.image.chosen()
        if choices:
            choices["denoise"] = self.denoise.value
        return choices
