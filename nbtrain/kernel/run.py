"""`Run`: open a run's folder to sample, score, export or push it. The models are loaded only in a worker."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import turbo_of
from nbtrain.core.pictures import Pictures
from nbtrain.core.remedies import Remedy
from nbtrain.core.run_folder import FORM, SAMPLES
from nbtrain.core.text import clean_location, tidy, with_trigger
from nbtrain.data.images.source_picture import Picture, Sources
from nbtrain.events import Listener, Notice
from nbtrain.kernel import exports
from nbtrain.kernel.civitai_export import export_kit
from nbtrain.kernel.judges.catalog import judge_of
from nbtrain.kernel.judges.judge import step_labels
from nbtrain.kernel.judges.strengths import steps_by_strengths
from nbtrain.kernel.progress import or_progress_bar
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.loras.stacks import as_stack
from nbtrain.mirroring.working_copies import open_history
from nbtrain.projects.attempts import attempts_beside
from nbtrain.publishing import hub, hub_access
from nbtrain.publishing.gallery import chosen_gallery
from nbtrain.publishing.kit import Kit
from nbtrain.publishing.listing import Listing
from nbtrain.resolving.moves import job_at
from nbtrain.runs import replay
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.scoring.scores import Best, Scores, stored_scores
from nbtrain.scoring.verdicts import training_of
from nbtrain.settings.job import Job
from nbtrain.settings.methods import Layout

_MOST_SCORED = 1000


class Run:
    """A training run, opened from its folder on any machine.

    Args:
        path: The run's folder, which the job named as `output`.
        model: Where the base model is now, if it was a local file or folder that has moved. For sampling, it may
            also be another model of the same family.
        device: The device to sample on: "cuda", "mps" or "cpu". By default the best one here, unless the job
            chose the CPU.
        memory_limit: The most GiB of GPU memory that sampling may use, or "auto". By default, the job's.

    Attributes:
        path: The run's folder, as an absolute path.
        job: The job that the run was trained with, with every setting filled in.
        resumed_from: The step at which the last call of `train` started; 0 for a fresh run.
        processes: The number of processes that trained.
        class_images: How many class images were "generated", and how many "reused".

    Raises:
        UserError: If the folder holds no run.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: str | os.PathLike[str] | None = None,
        device: str | None = None,
        memory_limit: float | str | None = None,
    ) -> None:
        self.path = Path(clean_location(path)).absolute()
        self._model = model
        self._device = device
        self._memory_limit = memory_limit
        self._open(open_history(self.path))

    @property
    def steps(self) -> list[int]:
        """The steps that can be sampled, exported or pushed."""
        return self._history().steps

    @property
    def step(self) -> int:
        """The highest saved step, or 0 if there is none yet."""
        return self._history().step

    @property
    def finished(self) -> bool:
        """Whether the run had done all of its steps when it was opened."""
        return self._finished

    @property
    def attempts(self) -> list[Run]:
        """All runs of this one's project that can be opened, in order. Outside a project, only this one."""
        paths = []
        if (self.path.parent / FORM).is_file():
            paths = attempts_beside(self.path)
        if self.path not in paths and self._exists():
            return [self]
        runs = []
        for path in paths:
            if path == self.path:
                runs.append(self)
                continue
            with suppress(UserError):
                runs.append(Run(path, self._model, self._device, self._memory_limit))
        return runs

    @property
    def trained_at(self) -> float:
        """When training last started or resumed, in seconds since 1970."""
        return self._history().newest_time

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """The layouts that `export` can write for this run."""
        return self.job.training_method.layouts

    @property
    def weights(self) -> Path:
        """The path of the latest LoRA file or model folder. It is exported first if it is not there."""
        return self.export()

    @property
    def previews(self) -> Pictures:
        """The previews that were generated during training, in order of steps."""
        return Pictures(replay.previews(self.path, self._history().require_record()), "Previews, in order of steps")

    @property
    def best(self) -> Best | None:
        """The step that scores best, as an int with a `reason`, or None if no step beats the base model.

        The run is scored first if it has not been.
        """
        scores = stored_scores(self._history()) or self.score()
        return scores.best

    def export(self, step: int | None = None, layout: Layout | None = None, on_event: Listener | None = None) -> Path:
        """Return the path of a step's weights, and write them first if they are not there.

        Args:
            step: One of `steps`. By default, the latest.
            layout: "lora", "folder" (a diffusers model) or "single_file". For a LoRA, the last two merge it into its
                base model. By default, "lora" for a LoRA and "folder" for a full fine-tune.
            on_event: A function that receives progress events. By default, a progress bar is shown.

        Returns:
            The file or folder, inside the run's folder.
        """
        if layout not in (None, *self.layouts):
            raise UserError(
                f"This run cannot be exported as {layout!r}. Leave layout out, or give {' or '.join(self.layouts)}.",
                code="unknown_layout",
            )
        return self._exported(step, layout, or_progress_bar(on_event)).path

    def export_civitai(
        self,
        step: int | None = None,
        *,
        title: str | None = None,
        author: str | None = None,
        description: str | None = None,
        licence: str | None = None,
        gallery: Iterable[str | os.PathLike[str]] | None = None,
        on_event: Listener | None = None,
    ) -> Kit:
        """Write a folder and a zip for Civitai, with the LoRA, samples that link to it, and a description.

        Nothing is uploaded. The title, the author, the description and the licence are remembered for the next export.

        Args:
            step: One of `steps`. By default, the latest.
            title: The LoRA's title, which also names its file. At first, the run's name.
            author: Your name, as others should see it.
            description: Your own words, which come before the trigger word and the settings.
            licence: The LoRA's licence. At first, the base model's.
            gallery: Files of that step's samples or previews. By default, those that a push would take. If there are
                none, four samples are drawn.
            on_event: A function that receives progress events. By default, a progress bar is shown.

        Returns:
            The kit, with its `folder` and its `zip`, which are in the run's `civitai` folder.
        """
        if not self.job.training_method.has_frozen_base:
            raise UserError(
                'The kit for Civitai is for a LoRA. Export this full model with layout="single_file".',
                code="not_a_lora",
            )
        listener = or_progress_bar(on_event)
        listing = Listing.load(self.path, self.record)
        listing = listing.changed(title=title, author=author, description=description, licence=licence)
        shown = None
        if gallery is not None:
            shown = chosen_gallery(gallery)
        weights = self._exported(step, "lora", listener)

        def draw(prompt: str) -> None:
            self._require_own_base()
            self.sample(prompt, step=weights.step, on_event=listener)

        return export_kit(self._history(), weights, listing, shown, self._sampler, draw, listener)

    def score(self, count: int = 12, on_event: Listener | None = None, *, thorough: bool = False) -> Scores:
        """Score the kept steps, come to a verdict, and save both as scores.json.

        Samples of the subject are compared with the photos by DINOv2. A run that learned from pairs is scored by how
        close its results come to the true pictures.

        Args:
            count: The most subject pictures to generate for each step, along with half as many of its class. For
                pairs, the most held-out pairs to use.
            on_event: A function that receives progress events. By default, a progress bar is shown.
            thorough: Score every kept step on `count` pictures, however long that takes. Otherwise as many steps and
                pictures are scored as fit in a fifth of the training's time.

        Returns:
            A table with a row for each scored step. It has a `verdict`, its `evidence`, the `advice` on what to do
            next, and any `best` step.
        """
        if not isinstance(count, int) or not 1 <= count <= _MOST_SCORED:
            raise UserError(f"count is {count!r}. Give a whole number from 1 to {_MOST_SCORED}, or leave it out.")
        listener = or_progress_bar(on_event)
        history = self._history(thorough=True)
        exports.chosen_step(history, None)  # raises if nothing is saved
        self._require_own_base()
        scores = judge_of(self.job).score(self, history.steps, count, thorough, listener)
        scores = replace(scores, training=training_of(history.require_record()))
        scores.save(history, lambda text: listener(Notice(text)))
        return scores

    def sample(
        self,
        prompt: str | None,
        count: int = 4,
        seed: int = 0,
        *,
        base: bool = False,
        step: int | None = None,
        strength: float = 1.0,
        negative_prompt: str | None = None,
        size: int | str | tuple[int, int] | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        on_event: Listener | None = None,
        loras: Any = None,
        turbo: bool = False,
        source: Sources | None = None,
        source_guidance: float | None = None,
        sampler: str | None = None,
        image: Picture | None = None,
        hires: float | None = None,
        denoise: float | None = None,
    ) -> Pictures:
        """Generate pictures with the run's weights, and save them with their settings in its `samples` folder.

        Args:
            prompt: What to generate. Stable Diffusion models read A1111's weights and BREAK in it.
                For a run that learned from pairs, None stands for its own instruction.
            count: The number of pictures.
            seed: The seed of the first picture. Picture n has the seed `seed + n`.
            base: Use the base model without the run's weights, for comparison.
            step: One of `steps`. By default, the latest.
            strength: The factor by which a plain LoRA is scaled.
            negative_prompt: What to steer away from, on a model that takes one.
            size: One side, (width, height), or text such as "512x768". By default, the training resolution.
            steps: The number of denoising steps. By default, the job's `sample_steps`.
            guidance: The guidance scale. By default, the job's.
            on_event: A function that receives progress events. By default, a progress bar is shown.
            loras: Further LoRAs to stack: a list of files, each alone or as (file, strength).
            turbo: Use the family's distilled model, with its few steps.
            source: The picture to start from, for a run that learned from pairs. The result has its shape, unless
                `size` gives both sides.
            source_guidance: How closely to follow `source`. By default, the job's.
            sampler: A sampler's usual name, such as "Euler a" or "DPM++ 2M Karras". By default, the job's.
            image: A picture to redraw, for picture to picture. The result has its shape, unless `size` gives both
                sides.
            hires: Enlarge each picture by this factor, such as 1.5, and redraw it in a second pass.
            denoise: How much `image` and `hires` redraw, from 0 to 1. By default, 0.5.

        Returns:
            The pictures, which a notebook shows as a grid. Their files are in `paths`.
        """
        listener = or_progress_bar(on_event)
        further = as_stack(loras)
        model = self._sampler
        if turbo:
            turbo_model = turbo_of(self.record.base.family)
            model = RunSampler(self.path, self.record, turbo_model, self._device, self._memory_limit)
        if prompt is None and self.job.objective.takes_source:
            prompt = self.job.instruction
        if isinstance(prompt, str):
            trigger = next(iter(self.record.trigger_words), None)
            prompt = with_trigger(tidy(prompt), trigger)
        order = model.order(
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
        if strength != 1 and (self.job.dora or not self.job.training_method.has_frozen_base):
            raise UserError(f"strength scales a plain LoRA, not a DoRA or a full model. {Remedy.FULL_STRENGTH}")

        folder = self.path / SAMPLES
        extras = ""
        if further:
            extras += f", with {order.further_loras}"
        if turbo:
            extras += ", on Turbo"
        if base:
            paths = model.sample(order, None, further, listener, folder, "base")
            return Pictures(paths, f"{order.prompt} (base model{extras})")

        weights = self._exported(step, None, listener)
        order = order.model_copy(update={"step": weights.step})
        name = f"step-{weights.step}"
        paths = model.sample(order, weights.path, further, listener, folder, name, weights.segment_id)
        if order.strength != 1:
            extras = f", strength {order.strength:g}{extras}"
        heading = f"{order.prompt} (step {weights.step}{extras}) {self.unfinished_note()}"
        return Pictures(paths, heading.rstrip())

    def compare(
        self,
        prompts: str | Sequence[str] | None = None,
        count: int = 2,
        seed: int = 0,
        on_event: Listener | None = None,
        *,
        strengths: Sequence[float] | None = None,
    ) -> Image.Image:
        """Return a grid with a row for the base model and for each kept step, with the same seeds in every row.

        If the run has been scored, the recommended step is marked. A run that learned from pairs shows its results on
        held-out pairs, between their sources and the true pictures.

        Args:
            prompts: One prompt or several. By default, the job's preview prompts, or else its own and its class prompt.
            count: The number of pictures for each prompt in a row.
            seed: The seed of the first picture for each prompt.
            on_event: A function that receives progress events. By default, a progress bar is shown.
            strengths: LoRA strengths, such as [0.6, 0.8, 1]. The grid then has columns for each of them.

        Returns:
            The grid, as one PIL image.
        """
        listener = or_progress_bar(on_event)
        history = self._history(thorough=True)
        self._require_own_base()
        labels = step_labels(history.steps, stored_scores(history))
        if strengths is not None:
            return steps_by_strengths(self, labels, prompts, strengths, count, seed, listener)
        return judge_of(self.job).compare_steps(self, labels, prompts, count, seed, listener)

    def push(
        self,
        repo_id: str | None = None,
        public: bool = False,
        *,
        step: int | None = None,
        dry_run: bool = False,
        gallery: Iterable[str | os.PathLike[str]] | None = None,
        on_event: Listener | None = None,
        overwrite: bool = False,
    ) -> hub.Pushed:
        """Upload the weights, a gallery, the job and a model card to the Hugging Face Hub, in one commit.

        Args:
            repo_id: The repo, as "user/name". By default, the job's `hub_repo`.
            public: Make the repo public. Otherwise a new repo is private.
            step: One of `steps`. By default, the latest.
            dry_run: Send nothing, and only return what would be uploaded.
            gallery: Files of samples or previews to show, in place of the default choice.
            on_event: A function that receives progress events. By default, a progress bar is shown.
            overwrite: Also replace files in the repo that nbtrain did not write.

        Returns:
            The repo's URL, as a string that also lists what was uploaded.
        """
        repo_id = hub_access.checked_repo_id(repo_id or self.job.hub_repo)
        shown = None
        if gallery is not None:
            shown = chosen_gallery(gallery)
        weights = self._exported(step, None, or_progress_bar(on_event))
        return hub.push_step(
            self._history(), weights, repo_id, shown, public=public, dry_run=dry_run, overwrite=overwrite
        )

    def require_finished(self) -> None:
        """Raise `UserError` unless the run has done all its steps. In a notebook, that ends Run All."""
        note = self.unfinished_note()
        if note:
            raise UserError(
                f"{note} Run the training cell again to continue, or the cells below to try it as it is.",
                code="run_is_unfinished",
            )

    def unfinished_note(self) -> str:
        """Return a sentence that says how far the run has come, or an empty string if it has finished."""
        history = self._history()
        steps = history.require_record().job["steps"]
        if history.is_finished:
            return ""
        return f"The run is unfinished, at step {history.step} of {steps}."

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `nbtrain train --json` prints: the folder, the weights, the step and so on."""
        history = self._history()
        exported = history.entry(self.job.training_method.usual_layout, history.step, history.check)
        return {
            "run": str(self.path),
            "weights": str(exported.path) if exported else None,
            "step": history.step,
            "finished": self.finished,
            "resumed_from": self.resumed_from,
            "exact": self.record.exact,
            "processes": self.processes,
            "class_images": self.class_images,
        }

    def __repr__(self) -> str:
        summary = self.to_json()
        text = f"Run at step {summary['step']} of {self.job.steps}"
        if not self.finished:
            text += ", unfinished,"
        text += f" in {self.path}"
        if summary["weights"]:
            text += f"\nWeights: {summary['weights']}"
        return text

    def _repr_html_(self) -> str:
        return "<p>" + html.escape(repr(self)).replace("\n", "<br>") + "</p>"

    def _exists(self) -> bool:
        return self.path.is_dir() and open_history(self.path).record is not None

    def _require_own_base(self) -> None:
        if judge_of(self.job).needs_base(self.job):
            self._sampler.require_own_base()

    def _open(self, history: History) -> None:
        record = history.require_record()
        self.record = record
        self.job: Job = job_at(self.path, record)
        self.resumed_from = record.resumed_from
        self.processes = record.processes
        self.class_images = record.class_images
        self._finished = history.is_finished
        self._sampler = RunSampler(self.path, record, self._model, self._device, self._memory_limit)

    def _history(self, thorough: bool = False) -> History:
        """Read the folder as it is now. If the run was started over meanwhile, take on its new settings."""
        history = open_history(self.path, thorough)
        if history.require_record().segments[0].id != self.record.segments[0].id:
            self._open(history)
        return history

    def _exported(self, step: int | None, layout: Layout | None, listener: Listener) -> Entry:
        history = self._history(thorough=True)
        layout = layout or self.job.training_method.usual_layout
        return exports.exported(history, step, layout, self._sampler, listener)
