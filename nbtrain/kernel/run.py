"""`Run`: a run's folder, opened. It holds no model; workers do the heavy parts."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES, turbo_of
from nbtrain.core.pictures import Pictures
from nbtrain.core.remedies import Remedy
from nbtrain.core.run_folder import FORM, SAMPLES
from nbtrain.core.text import clean_location, tidy, with_trigger
from nbtrain.data.images.source_picture import Picture
from nbtrain.events import Listener, Notice, Stage
from nbtrain.kernel import evaluate, exports
from nbtrain.kernel.progress import or_progress_bar, with_progress, without_progress
from nbtrain.kernel.run_tasks import RunTasks
from nbtrain.kernel.trial_pairs import FEWEST_SHOWN, TrialPairs
from nbtrain.loras.stacks import as_stack
from nbtrain.mirroring.working_copies import open_history
from nbtrain.projects.attempts import attempts_beside
from nbtrain.publishing import hub, hub_access
from nbtrain.publishing.gallery import chosen_gallery
from nbtrain.resolving.moves import job_at
from nbtrain.runs import past
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.scoring.scores import Best, Scores, stored_scores
from nbtrain.settings.job import Job
from nbtrain.settings.methods import Layout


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
        self._machine = (model, device, memory_limit)
        self._open(open_history(self.path))

    @property
    def steps(self) -> list[int]:
        """The steps that can be sampled, exported or pushed."""
        return self._history().steps

    @property
    def step(self) -> int:
        return self._history().step

    @property
    def finished(self) -> bool:
        return self._finished

    @property
    def attempts(self) -> list[Run]:
        """All runs of this one's project that can be opened, in order. Outside a project, only this one."""
        paths = attempts_beside(self.path) if (self.path.parent / FORM).is_file() else []
        if self.path not in paths and self._exists():
            return [self]
        runs = []
        for path in paths:
            with suppress(UserError):
                runs.append(self if path == self.path else Run(path, *self._machine))
        return runs

    @property
    def trained_at(self) -> float:
        """When training last began or went on, in seconds since 1970."""
        return self._history().newest_time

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
        return Pictures(past.previews(self.path, self._history().ruling), "Previews, in order of steps")

    @property
    def best(self) -> Best:
        """The step to keep, with the reason. Scores the run first if that has not been done."""
        return (stored_scores(self._history()) or self.score()).best

    def export(self, step: int | None = None, layout: Layout | None = None, on_event: Listener | None = None) -> Path:
        """The weights at a step, which are written if they are not there yet.

        `layout` is "lora", "folder" (diffusers) or "single_file". For a LoRA, the last two merge it into its base.
        """
        if layout not in (None, *self.layouts):
            raise UserError(f"This run cannot be exported as {layout!r}. Choose one of {', '.join(self.layouts)}.")
        return self._exported(step, layout, or_progress_bar(on_event)).path

    def score(self, count: int = 12, on_event: Listener | None = None) -> Scores:
        """Rate each kept step from `count` subject pictures and half as many of its class, with DINOv2.

        A run that learned from pairs is rated by how close it comes to the truth, on up to `count` held-out ones.
        """
        listener, history = or_progress_bar(on_event), self._history(thorough=True)
        exports.chosen_step(history, None)
        self._require_own_base()
        weights = {step: self.export(step, on_event=listener) for step in history.steps}
        scores: Scores
        if self.job.has_pairs:
            scores = TrialPairs(self._tasks, max(1, count)).score(self._tasks, weights, listener)
        else:
            scores = evaluate.score(self._tasks, {0: None} | weights, count, listener)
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
        source: Picture | None = None,
        source_guidance: float | None = None,
    ) -> Pictures:
        """Draw from the exported file, or with `base` from the model as it was. Picture n has the seed `seed + n`.

        `step` picks a checkpoint, `strength` scales a LoRA, and `size` is a side, (width, height) or "512x768".
        `loras` stacks further ones: files, each alone or as (file, strength).
        `turbo` draws on the family's distilled model, in its few steps.
        `source` is the picture to start from, for a run that learned from pairs. The result has its shape.
        Such a run takes a `prompt` of None for its own.
        The pictures are also saved in the run's `samples` folder, with their settings.
        """
        listener, further = or_progress_bar(on_event), as_stack(loras)
        trigger = next(iter(self.record.trigger_words), None)
        tasks = self._tasks
        if turbo:
            tasks = RunTasks(self.path, self.record, turbo_of(self.record.base.family), *self._machine[1:])
        prompt = self.job.instruction if prompt is None and self.job.has_pairs else prompt
        text = with_trigger(tidy(prompt), trigger) if isinstance(prompt, str) else prompt
        order = tasks.order(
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
        if strength != 1 and (self.job.dora or not self.job.training_method.has_frozen_base):
            raise UserError(f"strength scales a plain LoRA, not a DoRA or a full model. {Remedy.FULL_STRENGTH}")
        folder = self.path / SAMPLES
        stacked = (f", with {order.further_loras}" if further else "") + ", on Turbo" * turbo
        if base:
            paths = tasks.sample(order, None, further, listener, folder=folder, name="base")
            return Pictures(paths, f"{order.prompt} (base model{stacked})")
        weights = self._exported(step, None, listener)
        order, name = order.model_copy(update={"step": weights.step}), f"step-{weights.step}"
        paths = tasks.sample(order, weights.path, further, listener, folder=folder, name=name, leg=weights.leg)
        scaled = f", strength {order.strength:g}" if order.strength != 1 else ""
        return Pictures(
            paths, f"{order.prompt} (step {weights.step}{scaled}{stacked}) {self.unfinished_note()}".rstrip()
        )

    def compare(
        self,
        prompts: str | Sequence[str] | None = None,
        count: int = 2,
        seed: int = 0,
        on_event: Listener | None = None,
    ) -> Image.Image:
        """One picture: a row for the base model and for each kept step, with the same seeds in every row.

        If the run has been scored, the recommended step is marked. A run that learned from pairs shows held-out ones,
        between their sources and the truth.
        """
        history = self._history(thorough=True)
        self._require_own_base()
        scores = stored_scores(history)
        labels = {0: "Base model"} | ({int(scores.best): f"Step {int(scores.best)}: recommended"} if scores else {})
        if self.job.has_pairs:
            pairs = TrialPairs(self._tasks, max(count, FEWEST_SHOWN), prompts)
            return self._compare_pairs(pairs, history.steps, labels, seed, or_progress_bar(on_event))
        chosen = evaluate.prompts_to_compare(self.job, prompts)
        listener, rows = or_progress_bar(on_event), []
        for step in with_progress([0, *history.steps], Stage.COMPARING, listener):
            options: dict[str, Any] = {"base": not step, "step": step, "on_event": without_progress(listener)}
            images = [image for prompt in chosen for image in self.sample(prompt, count, seed, **options)]
            rows.append((labels.get(step, f"Step {step}"), images))
        return pictures.labelled_rows(rows, 128 if self.record.resolution <= 128 else 256, chosen)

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
        """Upload the weights, a gallery, the job and a model card in one commit, and return the repo's URL.

        The repo is private unless `public`. With `dry_run`, the result shows what would go, and nothing is sent.
        `gallery` names samples or previews to show in place of the default choice.
        Files in the repo that nbtrain did not write are replaced only with `overwrite`.
        """
        repo_id = hub_access.checked_repo_id(repo_id or self.job.hub_repo)
        shown = None if gallery is None else chosen_gallery(gallery)
        weights = self._exported(step, None, or_progress_bar(on_event))
        return hub.push_step(
            self._history(), weights, repo_id, shown, public=public, dry_run=dry_run, overwrite=overwrite
        )

    def require_finished(self) -> None:
        """End Run All, with a sentence, unless the run has done all its steps."""
        if note := self.unfinished_note():
            raise UserError(f"{note} Run the training cell again to continue, or the cells below to try it as it is.")

    def unfinished_note(self) -> str:
        """A sentence that says how far the run is by now; empty once it has finished."""
        history = self._history()
        steps = history.ruling.job["steps"]
        return "" if history.is_finished else f"The run is unfinished, at step {history.step} of {steps}."

    def to_json(self) -> dict[str, Any]:
        history = self._history()
        exported = history.entry(self.job.training_method.usual_layout, history.step, history.check)
        return {
            "run": str(self.path),
            "weights": exported and str(exported.path),
            "step": history.step,
            "finished": self.finished,
            "resumed_from": self.resumed_from,
            "exact": self.record.exact,
            "processes": self.processes,
            "class_images": self.class_images,
        }

    def __repr__(self) -> str:
        state = self.to_json()
        weights = f"\nWeights: {state['weights']}" if state["weights"] else ""
        unfinished = "" if self.finished else ", unfinished,"
        return f"Run at step {state['step']} of {self.job.steps}{unfinished} in {self.path}{weights}"

    def _repr_html_(self) -> str:
        return "<p>" + html.escape(repr(self)).replace("\n", "<br>") + "</p>"

    def _compare_pairs(
        self, pairs: TrialPairs, steps: list[int], labels: dict[int, str], seed: int, listener: Listener
    ) -> Image.Image:
        rows = []
        for step in with_progress(steps, Stage.COMPARING, listener):
            weights = self.export(step, on_event=without_progress(listener))
            rows.append((labels.get(step, f"Step {step}"), pairs.results(self._tasks, weights, seed, listener)))
        return pairs.sheet(rows)

    def _exists(self) -> bool:
        return self.path.is_dir() and open_history(self.path).record is not None

    def _require_own_base(self) -> None:
        # A whole model that learned from pairs is judged without its base, which may be gone.
        if self.job.training_method.has_frozen_base or not self.job.has_pairs:
            self._tasks.require_own_base()

    def _open(self, history: History) -> None:
        self.record = record = history.ruling
        self.job: Job = job_at(self.path, record)
        self._finished = history.is_finished
        self.resumed_from, self.processes = record.resumed_from, record.processes
        self.class_images = record.class_images
        self._tasks = RunTasks(self.path, record, *self._machine)

    def _history(self, thorough: bool = False) -> History:
        """As the folder is now. If the run was begun anew meanwhile, it may have other settings."""
        history = open_history(self.path, thorough)
        if history.ruling.lineage[0].id != self.record.lineage[0].id:
            self._open(history)
        return history

    def _exported(self, step: int | None, layout: Layout | None, listener: Listener) -> Entry:
        history = self._history(thorough=True)
        layout = layout or self.job.training_method.usual_layout
        return exports.exported(history, step, layout, self._tasks, listener)
