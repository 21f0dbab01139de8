"""`Run`: a run's folder, opened. It holds no model; workers do the heavy parts."""

from __future__ import annotations

import html
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.job import Job
from nbtrain.core.methods import Layout
from nbtrain.core.pictures import Pictures
from nbtrain.core.text import clean_location, tidy
from nbtrain.events import Listener, Progress, Stage
from nbtrain.kernel import evaluate
from nbtrain.kernel.progress import or_progress_bar, without_progress
from nbtrain.kernel.run_tasks import RunTasks
from nbtrain.runs import hub
from nbtrain.runs.checkpoints import list_checkpoints, newest_intact
from nbtrain.runs.record import read_record, weights_name
from nbtrain.runs.scores import Best, Scores, stored_scores
from nbtrain.tasks import SampleOrder


class Run:
    """Open a run on any machine. `model` says where its base model is now, if that was a local file which has moved.

    Sampling keeps to the job's `memory_limit`, unless another is given here.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: str | os.PathLike[str] | None = None,
        device: str | None = None,
        memory_limit: float | str | None = None,
    ) -> None:
        self.path = Path(clean_location(path)).absolute()
        record = read_record(self.path)
        if record is None:
            raise UserError(
                f"{self.path} is not a run: it has no run.json. Give the folder that the job named as output."
            )
        self.record, self.job = record, Job.from_stored(record.job, record.given)
        self.resumed_from, self.processes, self.class_images = (
            record.resumed_from,
            record.processes,
            record.class_images,
        )
        self._tasks = RunTasks(self.path, record, model, device, memory_limit)

    @property
    def steps(self) -> list[int]:
        """The steps that can be sampled, exported or pushed."""
        exported = {step for step, name in self.record.exports.items() if (self.path / name).exists()}
        return sorted(exported | {checkpoint.step for checkpoint in list_checkpoints(self.path)})

    @property
    def step(self) -> int:
        return max(self.steps, default=0)

    @property
    def finished(self) -> bool:
        return self.record.status == "finished"

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """What `export` can write."""
        method = self.job.training_method
        return method.layouts if FAMILIES[self.record.base.family].exports_whole_model else (method.usual_layout,)

    @property
    def weights(self) -> Path:
        """The latest LoRA file or model folder."""
        return self.export()

    @property
    def previews(self) -> Pictures:
        files = sorted(self.path.glob("previews/step-*.png"), key=lambda file: (len(file.name), file.name))
        return Pictures(files, "Previews, in order of steps")

    @property
    def best(self) -> Best:
        """The step to keep, with the reason. Scores the run first if that has not been done."""
        return (stored_scores(self.path, self.steps) or self.score()).best

    def export(self, step: int | None = None, layout: Layout | None = None, on_event: Listener | None = None) -> Path:
        """The weights at a step, which are written if they are not there yet.

        `layout` is "lora", "folder" (diffusers) or "single_file". For a LoRA, the last two merge it into its base.
        """
        step, layouts = self._chosen(step), self.layouts
        if layout not in (None, *layouts):
            raise UserError(f"This run cannot be exported as {layout!r}. Choose one of {', '.join(layouts)}.")
        layout = layout or self.job.training_method.usual_layout
        if not self._export_path(step, layout).exists():
            self._tasks.export(step, layout, or_progress_bar(on_event))
        return self._export_path(step, layout)

    def score(self, count: int = 12, on_event: Listener | None = None) -> Scores:
        """Rate each kept step from `count` subject pictures and half as many of its class, with DINOv2."""
        listener = or_progress_bar(on_event)
        self._chosen(None)
        weights = {step: self.export(step, on_event=listener) for step in self.steps}
        return evaluate.score(self._tasks, {0: None} | weights, count, listener)

    def sample(
        self,
        prompt: str,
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
    ) -> Pictures:
        """Draw from the exported file, or with `base` from the model as it was. Picture n has the seed `seed + n`.

        `step` picks a checkpoint, `strength` scales a LoRA, and `size` is a side, (width, height) or "512x768".
        The pictures are also saved in the run's `samples` folder, with their settings.
        """
        listener = or_progress_bar(on_event)
        width, height = _sides(size or self.record.resolution)
        order = SampleOrder.checked(
            prompt=tidy(prompt) if isinstance(prompt, str) else prompt,
            count=count,
            seed=seed,
            step=0 if base else self._chosen(step),
            strength=strength,
            negative_prompt=negative_prompt,
            width=width,
            height=height,
            steps=self.job.sample_steps if steps is None else steps,
            guidance=self.job.guidance if guidance is None else guidance,
        )
        if strength != 1 and (self.job.dora or not self.job.training_method.has_frozen_base):
            raise UserError("strength scales a plain LoRA, not a DoRA or a full model. Leave it out.")
        paths = self._tasks.sample(order, None if base else self.export(order.step, on_event=listener), listener)
        return Pictures(paths, f"{order.prompt} (base model)" if base else order.prompt)

    def compare(
        self,
        prompts: str | Sequence[str] | None = None,
        count: int = 2,
        seed: int = 0,
        on_event: Listener | None = None,
    ) -> Image.Image:
        """One picture: a row for the base model and for each kept step, with the same seeds in every row.

        If the run has been scored, the recommended step is marked.
        """
        scores = stored_scores(self.path, self.steps)
        labels = {0: "Base model"} | ({int(scores.best): f"Step {int(scores.best)}: recommended"} if scores else {})
        usual = [text for concept in self.job.all_concepts for text in (concept.prompt, concept.class_prompt) if text]
        chosen = (
            [prompts] if isinstance(prompts, str) else list(prompts or self.job.preview_prompts or dict.fromkeys(usual))
        )
        if not chosen:
            raise UserError(
                'This job has captions but no prompt, so say what to draw: run.compare(["a photo of ..."]).'
            )
        listener, steps, rows = or_progress_bar(on_event), [0, *self.steps], []
        for done, step in enumerate(steps):
            listener(Progress(Stage.COMPARING, done, len(steps)))
            options: dict[str, Any] = {"base": not step, "step": step, "on_event": without_progress(listener)}
            images = [image for prompt in chosen for image in self.sample(prompt, count, seed, **options)]
            rows.append((labels.get(step, f"Step {step}"), images))
        listener(Progress(Stage.COMPARING, len(steps), len(steps)))
        return pictures.labelled_rows(rows, 128 if self.record.resolution <= 128 else 256, chosen)

    def push(
        self, repo_id: str | None = None, public: bool = False, *, step: int | None = None, dry_run: bool = False
    ) -> hub.Pushed:
        """Upload the weights, a gallery, the job and a model card in one commit, and return the repo's URL.

        The repo is private unless `public`. With `dry_run`, the result shows what would go, and nothing is sent.
        """
        step = self._chosen(step)
        repo_id = hub.checked_repo_id(repo_id or self.job.hub_repo)
        return hub.push(hub.Parcel(self.path, self.record, self.export(step), step, repo_id), public, dry_run)

    def to_json(self) -> dict[str, Any]:
        exported = self._export_path(self.step)
        return {
            "run": str(self.path),
            "weights": str(exported) if exported.exists() else None,
            "step": self.step,
            "finished": self.finished,
            "resumed_from": self.resumed_from,
            "exact": self.record.exact,
            "processes": self.processes,
            "class_images": self.class_images,
        }

    def __repr__(self) -> str:
        weights = self.to_json()["weights"]
        return f"Run at step {self.step} of {self.job.steps} in {self.path}" + (
            f"\nWeights: {weights}" if weights else ""
        )

    def _repr_html_(self) -> str:
        return "<p>" + html.escape(repr(self)).replace("\n", "<br>") + "</p>"

    def _export_path(self, step: int, layout: Layout | None = None) -> Path:
        # The folder may have had another name when a step was exported.
        recorded = self.record.exports.get(step) if layout in (None, self.job.training_method.usual_layout) else None
        kept = recorded and (self.path / recorded).exists()
        return self.path / (
            recorded
            if recorded and kept
            else weights_name(self.job, step, layout or self.job.training_method.usual_layout)
        )

    def _chosen(self, step: int | None) -> int:
        if step is None and self._export_path(self.step).exists():
            return self.step
        if step is None and (checkpoint := newest_intact([self.path])):
            return checkpoint.step
        if step is None or not self.steps:
            raise UserError(
                f"{self.path} has no saved step yet. Train it first; until then only base=True can be sampled."
            )
        if step not in self.steps:
            raise UserError(f"This run kept no step {step}. Choose one of {self.steps}.")
        return int(step)


def _sides(size: Any) -> Sequence[Any]:
    sides = re.split(r"[xX×*,]", size) if isinstance(size, str) else size if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2):
        raise UserError("size is one side, or a width and a height: size=512, or size=(512, 768).")
    return sides[0], sides[-1]
