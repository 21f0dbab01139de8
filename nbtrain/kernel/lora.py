"""`Lora`: open a LoRA file from any trainer, to describe, sample, resize, merge or convert it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, Self, get_args

from nbtrain.core.bars import say
from nbtrain.core.errors import UserError
from nbtrain.core.pictures import Pictures
from nbtrain.core.secrets import refuse_tokens, without_tokens
from nbtrain.core.text import as_html, clean_location, safe_name, tidy
from nbtrain.data.images.source_picture import Picture, Sources
from nbtrain.events import Listener
from nbtrain.kernel.progress import or_progress_bar
from nbtrain.kernel.sampling.sampler import Sampler
from nbtrain.loras import origins
from nbtrain.loras.embeddings import NEEDS_EMBEDDING_KEY, embedding_beside, own_embedding
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.layouts import LoraLayout, kohya_caveats
from nbtrain.loras.lycoris import TITLES
from nbtrain.loras.matrices import Adapters, Kept, added_up, resized
from nbtrain.loras.shapes import part_of
from nbtrain.loras.stacks import as_stack, named, open_stack
from nbtrain.loras.starting import in_words, settings_of
from nbtrain.loras.writing import write_lora
from nbtrain.models.describe import describe, with_defaults_for
from nbtrain.settings.job import Job, ModelJob

Place = str | os.PathLike[str]


class Lora:
    """A LoRA, LoCon, DoRA, LoKr or LoHa in kohya's, diffusers' or peft's layout.

    Only `sample` loads a model. `resize`, `merge` and `convert` leave this file alone, and write a new LoRA.

    Args:
        path: The .safetensors file, or peft's folder.
        model: The base model, given as in a job. By default, the preset of the LoRA's family.
        device: The device to sample on: "cuda", "mps" or "cpu". By default, the best one here.
        memory_limit: The most GiB of GPU memory that sampling may use. By default, whatever is free.

    Attributes:
        path: The file or folder, as an absolute path.
        model: The base model that `sample` uses.
        family: The model family that the LoRA is for, such as "sdxl".
        layout: "kohya", "diffusers" or "peft".
        rank: The rank of most of its layers.
        kept: For a LoRA that `resize` returned, the share of the original that it holds. Otherwise None.

    Raises:
        UserError: If the file is not a LoRA, or does not fit `model`.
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
        self._open_arguments = (model, device, memory_limit)
        job: Job = ModelJob(model=model or "sd15", device=device or "auto", memory_limit=memory_limit or "auto")
        job = job.anchored()
        if model:
            self._fitted = open_lora(self.path, describe(job))
        else:
            self._fitted = open_lora(self.path, None)
            # Of the bases that a LoRA is recognized as fitting, only the practice model is a local folder.
            preset = "practice" if self._fitted.base.folder else self._fitted.base.family
            job = job.replace(model=preset)
        base = self._fitted.base
        job = with_defaults_for(job.replace(**origins.text_settings(self.metadata, base)), base)
        self._sampler = Sampler(job, base.resolution)
        self.model = job.model
        self.family = base.family
        self.layout = self._fitted.stored.layout
        self.rank: int = settings_of(self._fitted.shapes, base)["rank"]
        self.kept: Kept | None = None

    @property
    def metadata(self) -> dict[str, str]:
        """The metadata that its trainer stored in the file, without any access tokens."""
        return dict(without_tokens(self._fitted.stored.metadata))

    @property
    def weights(self) -> Path:
        """The same as `path`. A `Run` has `weights` too, so that either can be stacked or merged."""
        return self.path

    def describe(self) -> Description:
        """Return a few lines on its family, layout, layers and ranks, and on how it was trained."""
        fitted = self._fitted
        kind = " and ".join(title for name, title in TITLES.items() if fitted.names_of(name))
        if fitted.is_dora:
            kind = "DoRA"
        lines = [
            f"{self.path} is a {kind} for {self.family}, in the {self.layout} layout.",
            f"It adapts {in_words(fitted.shapes, fitted.base)}.",
            *origins.in_words(self.metadata),
            *fitted.notes,
        ]
        if NEEDS_EMBEDDING_KEY in self.metadata:
            lines.append(f"It needs its embedding beside it, as {embedding_beside(self.path).name}.")
        if self.kept:
            lines.append(str(self.kept))
        return Description("\n".join(lines))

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
        source: Sources | None = None,
        source_guidance: float | None = None,
        sampler: str | None = None,
        image: Picture | None = None,
        hires: float | None = None,
        denoise: float | None = None,
    ) -> Pictures:
        """Generate pictures with the LoRA, and save them with their settings.

        Args:
            prompt: What to generate.
            count: The number of pictures.
            seed: The seed of the first picture. Picture n has the seed `seed + n`.
            base: Use the base model without this LoRA, for comparison.
            strength: The factor by which the LoRA is scaled.
            negative_prompt: What to steer away from, on a model that takes one.
            size: One side, (width, height), or text such as "512x768". By default, the base model's resolution.
            steps: The number of denoising steps. By default, the usual number for the base model.
            guidance: The guidance scale. By default, the usual one for the base model.
            loras: Further LoRAs to stack: a list of files, each alone or as (file, strength).
            output: The folder to save the pictures in.
            on_event: A function that receives progress events. By default, a progress bar is shown.
            source: The picture to start from, on a model that edits. The result has its shape, unless `size` gives
                both sides.
            source_guidance: How closely to follow `source`.
            sampler: A sampler's usual name, such as "Euler a" or "DPM++ 2M Karras". By default, the model's usual one.
            image: A picture to redraw, for picture to picture. The result has its shape, unless `size` gives both
                sides.
            hires: Enlarge each picture by this factor, such as 1.5, and redraw it in a second pass.
            denoise: How much `image` and `hires` redraw, from 0 to 1. By default, 0.5.

        Returns:
            The pictures, which a notebook shows as a grid. Their files are in `paths`.
        """
        further = as_stack(loras)
        if isinstance(prompt, str):
            prompt = tidy(prompt)
        order = self._sampler.order(
            prompt,
            count,
            seed,
            strength=strength,
            negative_prompt=negative_prompt,
            size=size,
            steps=steps,
            guidance=guidance,
            further=further,
            source=source,
            source_guidance=source_guidance,
            sampler=sampler,
            image=image,
            hires=hires,
            denoise=denoise,
        )
        if base:
            weights = None
            stack = further
            name = "base"
            used = "base model"
        else:
            weights = self.path
            stack = ((self.path, order.strength), *further)
            name = safe_name(self.path.stem)[:40]
            used = f"{self.path.name} at {order.strength:g}"
        if order.further_loras:
            used += f", {order.further_loras}"
        open_stack(stack, self._fitted.base)  # refuses a LoRA that does not fit, before the model is downloaded
        folder = Path(clean_location(output)).absolute()
        paths = self._sampler.sample(order, weights, further, or_progress_bar(on_event), folder, name)
        return Pictures(paths, f"{order.prompt} ({used})")

    def resize(self, rank: int, output: Place | None = None, *, conv_rank: int | None = None) -> Self:
        """Write the closest LoRA of a lower rank, found by SVD, and print how much of this one it holds.

        Args:
            rank: The highest rank that a layer may have.
            output: The new file, or a folder for it. By default, it is written beside this one.
            conv_rank: The highest rank for convolutions. By default, `rank`.

        Returns:
            The new LoRA. Its `kept` is the share of this one that it holds.
        """
        checked = ModelJob(model="sd15", rank=rank, conv_rank=conv_rank)
        adapters, kept = resized(self._fitted.adapters(), checked.rank, checked.conv_rank or checked.rank)
        smaller = self._write(adapters, output, f"rank{checked.rank}", self.layout, self.metadata)
        smaller.kept = kept
        say(str(kept))
        return smaller

    def merge(self, others: Any, output: Place | None = None, *, strength: float = 1.0) -> Self:
        """Write one LoRA that acts exactly as this one stacked with others.

        Args:
            others: The other LoRAs: a list of files, each alone or as (file, strength).
            output: The new file, or a folder for it. By default, it is written beside this one.
            strength: The factor by which this LoRA is scaled.

        Returns:
            The new LoRA. Its ranks are the sums of theirs, and `resize` makes it smaller.
        """
        stack = as_stack([(self, strength)]) + as_stack(others)
        opened = open_stack(stack, self._fitted.base)
        if len(opened) < len(stack):
            raise UserError("An embedding cannot be merged into a LoRA. Leave it out.", code="embedding_cannot_merge")
        for path, _ in stack[1:]:
            if own_embedding(path):
                raise UserError(
                    f"{path.name} has an embedding, which a merge would lose. Merge the others into it, or stack them.",
                    code="embedding_cannot_merge",
                )
        for lora, _ in opened:
            for note in lora.notes:
                say(note)
        adapters = added_up((lora.adapters(), scale) for lora, scale in opened)
        shared_metadata = origins.shared([lora.stored.metadata for lora, _ in opened])
        metadata = shared_metadata | {"modelspec.merged_from": named(stack)}
        return self._write(adapters, output, "merged", self.layout, metadata)

    def convert(
        self, layout: LoraLayout | None = None, output: Place | None = None, *, text_encoder: bool = True
    ) -> Self:
        """Write the same LoRA in another layout, or without its text encoder layers.

        Args:
            layout: "kohya", "diffusers" or "peft", which is a folder. By default, the layout that it has.
            output: The new file, or a folder for it. By default, it is written beside this one.
            text_encoder: Whether to keep the layers of the text encoders.

        Returns:
            The new LoRA.
        """
        if layout not in (None, *get_args(LoraLayout)):
            raise UserError(
                f"layout is {layout!r}. Choose one of {', '.join(get_args(LoraLayout))}.", code="unknown_layout"
            )
        new_layout = layout or self.layout
        adapters = self._fitted.adapters()
        suffix: str = new_layout
        if not text_encoder:
            denoiser = self._fitted.base.spec.denoiser
            adapters = {name: adapter for name, adapter in adapters.items() if part_of(name) == denoiser}
            suffix = "no-text-encoder"
        if not adapters:
            raise UserError(
                f"{self.path.name} adapts only text encoders, so nothing would be left without them. Keep them."
            )
        return self._write(adapters, output, suffix, new_layout, self.metadata)

    def to_json(self) -> dict[str, Any]:
        """Return its path, family, layout, number of layers and ranks, as values that JSON can hold."""
        shapes = self._fitted.shapes
        return {
            "weights": str(self.path),
            "family": self.family,
            "layout": self.layout,
            "layers": len(shapes),
            **settings_of(shapes, self._fitted.base),
            "kept": None if self.kept is None else float(self.kept),
        }

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return str(self.describe())

    def _repr_html_(self) -> str:
        return self.describe()._repr_html_()

    def _write(
        self, adapters: Adapters, output: Place | None, suffix: str, layout: Any, metadata: dict[str, str]
    ) -> Self:
        """Write a new LoRA and open it. Unless `output` names the file, its name is this one's plus `suffix`."""
        if not isinstance(output, str | os.PathLike | None):
            raise UserError(
                f'output is {output!r}, and must be a path. A strength goes with its file: ("b.safetensors", 0.5).'
            )
        refuse_tokens({"output": output})
        stem = self.path.stem if self.path.is_file() else self.path.name
        default_name = f"{stem}-{suffix}"
        path = self.path.with_name(default_name)
        if output:
            path = Path(clean_location(output)).absolute()

        if layout == "peft" and path.suffix == ".safetensors":
            if self.layout != "peft":
                raise UserError("peft's layout is a folder. Give output without .safetensors.")
            layout = "diffusers"  # the nearest that is one file
        if layout != "peft" and path.suffix != ".safetensors":
            if output and (path.is_dir() or os.fspath(output).endswith(("/", "\\"))):
                path = path / default_name
            path = path.with_name(f"{path.name}.safetensors")

        embedding = own_embedding(self.path)
        if embedding:
            metadata = metadata | {NEEDS_EMBEDDING_KEY: "true"}
        try:
            written = write_lora(adapters, self._fitted.base, layout, path, metadata, self._fitted.stored.is_half)
            if embedding and not embedding_beside(written).exists():
                shutil.copyfile(embedding, embedding_beside(written))
        except OSError as error:
            raise UserError(f"{path} cannot be written: {error.strerror}. Give another place as output.") from None
        notes = list(self._fitted.notes)
        if self._fitted.names_of("lokr") or self._fitted.names_of("loha"):
            notes.append("The new file is a plain LoRA, and no longer a LoKr or a LoHa.")
        if layout == "kohya":
            notes += kohya_caveats(adapters)
        if written != path:
            notes.append(f"{path} holds something else, so this is {written.name}.")
        for note in notes:
            say(note)
        return type(self)(written, *self._open_arguments)


class Description(str):
    """Text that a notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "<p>" + as_html(self).replace("\n", "<br>") + "</p>"
