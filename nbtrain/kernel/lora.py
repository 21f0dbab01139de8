"""`Lora`: a LoRA file of any trainer's, opened without its run."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Self, get_args

from nbtrain.core.bars import say
from nbtrain.core.errors import UserError
from nbtrain.core.pictures import Pictures
from nbtrain.core.secrets import refuse_tokens, without_tokens
from nbtrain.core.text import as_html, clean_location, tidy
from nbtrain.data.images.source_picture import Picture
from nbtrain.events import Listener
from nbtrain.kernel.drawing import Drawer
from nbtrain.kernel.progress import or_progress_bar
from nbtrain.loras import origins
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.layouts import LoraLayout, kohya_caveats
from nbtrain.loras.matrices import Adapters, Kept, added_up, resized
from nbtrain.loras.shapes import part_of
from nbtrain.loras.stacks import as_stack, named, open_stack
from nbtrain.loras.starting import in_words, settings_of
from nbtrain.loras.writing import write_lora
from nbtrain.models.describe import describe, with_defaults_for
from nbtrain.settings.job import Job, ModelJob

Place = str | os.PathLike[str]


class Lora:
    """A LoRA, LoCon or DoRA in kohya's, diffusers' or peft's layout. Only `sample` loads a model.

    `model` is its base, as in a job. Without one, it is the preset of the LoRA's family.
    `resize`, `merge` and `convert` return a new `Lora`, in a new file beside this one unless `output` names it.
    """

    def __init__(
        self,
        path: Place,
        model: Place | None = None,
        device: str | None = None,
        memory_limit: float | str | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"Expected a LoRA file's path, not a {type(path).__name__}. For a run's, pass run.weights.")
        refuse_tokens({"path": path})
        self.path = Path(clean_location(path)).absolute()
        machine = {"device": device or "auto", "memory_limit": memory_limit or "auto"}
        job: Job = ModelJob(model=model or "sd15", **machine).anchored()
        self._fitted = fitted = open_lora(self.path, describe(job) if model else None)
        base = fitted.base
        job = job if model else job.replace(model="practice" if base.folder else base.family)
        self._given = (model, device, memory_limit)
        job = with_defaults_for(job.replace(**origins.text_settings(self.metadata, base)), base)
        self._drawer = Drawer(job, base.resolution)
        self.model, self.family, self.layout = job.model, base.family, fitted.stored.layout
        self.rank: int = settings_of(fitted.shapes, base)["rank"]
        """That of most of its layers."""
        self.kept: Kept | None = None
        """For one that `resize` made: how much of the original it holds."""

    @property
    def metadata(self) -> dict[str, str]:
        return dict(without_tokens(self._fitted.stored.metadata))

    @property
    def weights(self) -> Path:
        """As a `Run` has, so that either can be stacked or merged."""
        return self.path

    def describe(self) -> Description:
        fitted = self._fitted
        kind = "DoRA" if fitted.is_dora else "LoRA"
        lines = [
            f"{self.path} is a {kind} for {self.family}, in the {self.layout} layout.",
            f"It adapts {in_words(fitted.shapes, fitted.base)}.",
            *origins.in_words(self.metadata),
            *fitted.notes,
        ]
        return Description("\n".join([*lines, *([str(self.kept)] if self.kept else [])]))

    def sample(
        self,
        prompt: str,
        count: int = 4,
        seed: int = 0,
        *,
        base: bool = False,
        strength: float = 1.0,
        negative_prompt: str | None = None,
        size: int | str | tuple[int, int] | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        loras: Any = None,
        output: Place = "samples",
        on_event: Listener | None = None,
        source: Picture | None = None,
        source_guidance: float | None = None,
    ) -> Pictures:
        """As `Run.sample`. The pictures are also saved in the folder `output`."""
        further, text = as_stack(loras), tidy(prompt) if isinstance(prompt, str) else prompt
        order = self._drawer.order(
            size,
            steps,
            guidance,
            further,
            source,
            source_guidance=source_guidance,
            prompt=text,
            count=count,
            seed=seed,
            strength=strength,
            negative_prompt=negative_prompt,
        )
        weights, name = (None, "base") if base else (self.path, re.sub(r"[^\w-]+", "-", self.path.stem)[:40])
        open_stack(further if base else ((self.path, order.strength), *further), self._fitted.base)  # before a download
        folder = Path(clean_location(output)).absolute()
        paths = self._drawer.sample(order, weights, further, or_progress_bar(on_event), folder=folder, name=name)
        used = ["base model" if base else f"{self.path.name} at {order.strength:g}", order.further_loras]
        return Pictures(paths, f"{order.prompt} ({', '.join(filter(None, used))})")

    def resize(self, rank: int, output: Place | None = None, *, conv_rank: int | None = None) -> Self:
        """The nearest LoRA of at most `rank`, by SVD. It says, and has as `kept`, how much of this one that is."""
        checked = ModelJob(model="sd15", rank=rank, conv_rank=conv_rank)
        adapters, kept = resized(self._fitted.adapters(), checked.rank, checked.conv_rank or checked.rank)
        smaller = self._written(adapters, output, f"rank{checked.rank}", self.layout, self.metadata)
        smaller.kept = kept
        say(str(kept))
        return smaller

    def merge(self, others: Any, output: Place | None = None, *, strength: float = 1.0) -> Self:
        """One LoRA that acts as this one at `strength` stacked with `others`, which are given as in `sample`.

        It is exact, and its ranks are the sums of theirs. `resize` makes it smaller.
        """
        stack = as_stack([(self, strength)]) + as_stack(others)
        opened = open_stack(stack, self._fitted.base)
        for note in [note for lora, _ in opened for note in lora.notes]:
            say(note)
        adapters = added_up((lora.adapters(), strength) for lora, strength in opened)
        merged_from = named(stack)
        about = origins.shared([lora.stored.metadata for lora, _ in opened]) | {"modelspec.merged_from": merged_from}
        return self._written(adapters, output, "merged", self.layout, about)

    def convert(
        self, layout: LoraLayout | None = None, output: Place | None = None, *, text_encoder: bool = True
    ) -> Self:
        """The same LoRA in the layout "kohya", "diffusers" or "peft" (a folder), or without its text encoders."""
        if layout not in (None, *get_args(LoraLayout)):
            raise UserError(f"layout is {layout!r}. Choose one of {', '.join(get_args(LoraLayout))}.")
        denoiser = self._fitted.base.spec.denoiser
        adapters = {
            name: one for name, one in self._fitted.adapters().items() if text_encoder or part_of(name) == denoiser
        }
        if not adapters:
            raise UserError(f"{self.path.name} adapts only text encoders, so nothing would be left.")
        suffix = layout or self.layout if text_encoder else "no-text-encoder"
        return self._written(adapters, output, suffix, layout or self.layout, self.metadata)

    def to_json(self) -> dict[str, Any]:
        fitted = self._fitted
        about = {"weights": str(self.path), "family": self.family, "layout": self.layout, "layers": len(fitted.shapes)}
        return about | settings_of(fitted.shapes, fitted.base) | {"kept": self.kept and float(self.kept)}

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return str(self.describe())

    def _repr_html_(self) -> str:
        return self.describe()._repr_html_()

    def _written(
        self, adapters: Adapters, output: Place | None, suffix: str, layout: Any, about: dict[str, str]
    ) -> Self:
        if not isinstance(output, str | os.PathLike | None):
            raise UserError(
                f'output is {output!r}, and must be a path. A strength goes with its file: ("b.safetensors", 0.5).'
            )
        refuse_tokens({"output": output})
        stem = self.path.stem if self.path.is_file() else self.path.name
        path = Path(clean_location(output)).absolute() if output else self.path.with_name(f"{stem}-{suffix}")
        if layout == "peft" and path.suffix == ".safetensors":
            if self.layout != "peft":
                raise UserError("peft's layout is a folder. Give output without .safetensors.")
            layout = "diffusers"  # the nearest that is one file
        if layout != "peft" and path.suffix != ".safetensors":
            path = (
                path / f"{stem}-{suffix}"
                if output and (path.is_dir() or os.fspath(output).endswith(("/", "\\")))
                else path
            )
            path = path.with_name(f"{path.name}.safetensors")
        try:
            written = write_lora(adapters, self._fitted.base, layout, path, about, self._fitted.stored.is_half)
        except OSError as error:
            raise UserError(f"{path} cannot be written: {error.strerror}. Give another place as output.") from None
        for note in [*self._fitted.notes, *(kohya_caveats(adapters) if layout == "kohya" else [])]:
            say(note)
        if written != path:
            say(f"{path} holds something else, so this is {written.name}.")
        return type(self)(written, *self._given)


class Description(str):
    """Text that a notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "<p>" + as_html(self).replace("\n", "<br>") + "</p>"
