"""Carry out `compare`: show several runs in one grid, from the same seeds, and score them by one measure."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.files import digest
from nbtrain.core.run_folder import FORM, RECORD
from nbtrain.core.text import as_html, clean_location, html_table, text_table
from nbtrain.data.captions.subject_prompts import subject_prompt
from nbtrain.events import Stage
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.kernel.run import Run
from nbtrain.kernel.sampling import evaluate
from nbtrain.kernel.sampling.held_out_pairs import FEWEST_SHOWN, HeldOutPairs
from nbtrain.kernel.sampling.references import references
from nbtrain.models.helpers import fetch_dino
from nbtrain.projects.attempts import attempts_beside, names_of
from nbtrain.runs.differences import differences, in_words
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.metrics import Drawn, rate_each
from nbtrain.scoring.scores import Row, are_close

_SCORED_PICTURES = 12


@dataclass
class ComparedRun:
    """One row of a comparison: a run at one of its steps."""

    run: Run
    step: int
    name: str
    settings: dict[str, Any]
    """Its values of the settings that differ between the runs."""
    scores: Row | Closeness | None = None

    @property
    def label(self) -> str:
        """Its name, its step and the settings that set it apart."""
        label = f"{self.name}, step {self.step}"
        if self.settings:
            label += f": {in_words(self.settings)}"
        return label


class Comparison(pictures.OwnPicture):
    """The grid, as a PIL image. `rows` has each run with its label and scores, and `verdict` says which is best."""

    def __init__(self, grid: Image.Image | None = None, rows: Sequence[ComparedRun] = (), verdict: str = "") -> None:
        super().__init__(grid)
        self.rows = list(rows)
        self.verdict = verdict

    @property
    def labels(self) -> list[str]:
        """The label of each run, in order."""
        return [row.label for row in self.rows]

    @property
    def best(self) -> Run | None:
        """The run that scores best, or None if there are no scores."""
        best = _best(self.rows)
        return best.run if best else None

    def to_json(self) -> dict[str, Any]:
        """Return each run's step, settings and scores, with the best run and the reason."""
        runs = []
        for row in self.rows:
            scores = asdict(row.scores) if row.scores else None
            runs.append({"run": str(row.run.path), "step": row.step, "settings": row.settings, "scores": scores})
        best = str(self.best.path) if self.best else None
        return {"runs": runs, "best": best, "reason": self.verdict}

    def __repr__(self) -> str:
        lines = self.labels
        if self.best:
            lines.append(text_table(self._table()))
        if self.verdict:
            lines.append(self.verdict)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        html = f'<img alt="the runs side by side" style="max-width:100%" src="{pictures.data_url(self)}">'
        if self.best:
            html += html_table(self._table())
        return f"{html}<p>{as_html(self.verdict)}</p>"

    def _table(self) -> list[list[str]]:
        columns = next(row.scores.columns for row in self.rows if row.scores)
        body = [[row.name, str(row.step), *row.scores.cells()] for row in self.rows if row.scores]
        return [["run", "step", *columns], *body]


def compare(
    runs: Any, prompts: str | Sequence[str] | None, count: int, seed: int, score: bool, listener: events.Listener
) -> Comparison:
    """Return a grid with a row for each run and for each base model. The arguments are those of `nbtrain.compare`."""
    rows = _open_rows(runs)
    for row in rows:
        row.run._require_own_base()
    if any(row.run.job.has_pairs for row in rows):
        return _compare_on_pairs(rows, prompts, count, seed, score, listener)
    first = rows[0].run
    texts = evaluate.prompts_to_compare(first.job, prompts)

    def sample(row: ComparedRun, base: bool) -> list[Image.Image]:
        like = _settings_source(row.run, first)
        images: list[Image.Image] = []
        for text in texts:
            if not prompts:
                text = _with_own_subject(text, first, row.run)
            images += row.run.sample(
                text,
                count,
                seed,
                base=base,
                step=row.step,
                size=like.record.resolution,
                steps=like.job.sample_steps,
                guidance=like.job.guidance,
                on_event=without_progress(listener),
            )
        return images

    # Runs of one base model come together, after a row for that model, so that it is loaded once.
    by_base: dict[str, list[ComparedRun]] = {}
    for row in rows:
        by_base.setdefault(row.run.record.base.identity, []).append(row)
    grid_rows = []
    for group in by_base.values():
        grid_rows.append((group[0], True))
        grid_rows += [(row, False) for row in group]
    samples = [sample(row, is_base) for row, is_base in with_progress(grid_rows, Stage.COMPARING, listener)]

    verdict = ""
    if score:
        verdict = _score(rows, listener)
    labelled = []
    for (row, is_base), images in zip(grid_rows, samples, strict=True):
        if not is_base:
            heading = _heading(row, rows)
        elif len(by_base) > 1:
            heading = f"Base model of {row.name}"
        else:
            heading = "Base model"
        labelled.append((heading, images))
    grid = pictures.labelled_rows(labelled, evaluate.tile_side(first.record.resolution), texts)
    return Comparison(grid, rows, verdict)


def _compare_on_pairs(
    rows: list[ComparedRun],
    prompts: str | Sequence[str] | None,
    count: int,
    seed: int,
    score: bool,
    listener: events.Listener,
) -> Comparison:
    """Compare runs that learned from pairs, all on the first one's held-out sources."""
    for row in rows:
        if not row.run.job.has_pairs:
            raise UserError(f"{row.name} did not learn from pairs, and the others did. Compare each kind on its own.")
    shown = max(count, FEWEST_SHOWN)
    needed = shown
    if score:
        needed = max(shown, _SCORED_PICTURES)
    pairs = HeldOutPairs(rows[0].run._sampler, needed, prompts)

    results = []
    for row in with_progress(rows, Stage.COMPARING, listener):
        weights = row.run.export(row.step, on_event=without_progress(listener))
        images = pairs.results(row.run._sampler, weights, seed, listener)
        results.append(images)
        if score:
            row.scores = pairs.rate(row.step, images)

    verdict = ""
    if score:
        verdict = f"{_verdict(rows)} A score is the gain in dB of {pairs.measure}."
        splits = {(row.run.record.photos_mark, row.run.job.held_out) for row in rows}
        if len(splits) > 1:
            verdict += f" They are those of {rows[0].name}, and the others may have trained on them."
    labelled = [(_heading(row, rows), images) for row, images in zip(rows, results, strict=True)]
    return Comparison(pairs.sheet(labelled, shown), rows, verdict)


def _open_rows(runs: Any) -> list[ComparedRun]:
    """Open what the user gave: a list or a single one of runs, folders and (run, step) pairs."""
    is_single = isinstance(runs, str) or not isinstance(runs, Iterable) or _is_run_and_step(runs)
    items: list[Any]
    if isinstance(runs, Run):
        items = [*runs.attempts]
    elif is_single:
        items = [runs]
    else:
        items = list(runs)

    chosen: list[tuple[Run, int]] = []
    for item in items:
        run_or_folder = item
        step = None
        if _is_run_and_step(item):
            run_or_folder = item[0]
            step = item[1]
        for run in _open_runs(run_or_folder):
            if not run.step and is_single:  # an attempt that never got going
                continue
            if not run.step or step not in (None, *run.steps):
                raise UserError(f"{run.path} has no such saved step. It has {run.steps or 'none'}.")
            if step is None:
                chosen.append((run, run.step))
            else:
                chosen.append((run, int(step)))
    if not chosen:
        raise UserError(
            "There is no run with a saved step to compare. Give runs, their folders, or a project's folder."
        )
    names = names_of([run.path for run, _ in chosen])
    settings = differences([run._history().record_at(step) for run, step in chosen])
    return [ComparedRun(run, step, name, own) for (run, step), name, own in zip(chosen, names, settings, strict=True)]


def _open_runs(item: Any) -> list[Run]:
    """Return the run that `item` is or names, or all the runs in a project's folder or any other."""
    if isinstance(item, Run):
        return [item]
    if not isinstance(item, str | os.PathLike):
        raise UserError(f"Expected a Run or its folder, not a {type(item).__name__}. For a job, pass job.output.")
    folder = Path(clean_location(item)).absolute()
    if (folder / RECORD).is_file():
        return [Run(folder)]
    paths = []
    if (folder / FORM).is_file():
        paths = attempts_beside(folder / "run")
    if not paths:
        paths = sorted(file.parent for file in folder.glob(f"*/{RECORD}"))
    if not paths:
        return [Run(folder)]  # its record may be in a checkpoint; if not, this says what is wrong
    return [Run(path) for path in paths]


def _is_run_and_step(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int)


def _settings_source(run: Run, first: Run) -> Run:
    """Return the run whose size, steps and guidance `run` is sampled with."""
    # A seed gives the same noise only at the same size, but another family needs its own settings.
    if run.record.base.family == first.record.base.family:
        return first
    return run


def _subject_of(run: Run) -> str | None:
    return subject_prompt(run.job, run.job.all_concepts[0])


def _with_own_subject(text: str, first: Run, run: Run) -> str:
    """Return a prompt of the first run's with this run's name for the subject, which may be another."""
    first_subject = _subject_of(first)
    own_subject = _subject_of(run)
    if first_subject and own_subject:
        return text.replace(first_subject, own_subject)
    return text


def _score(rows: list[ComparedRun], listener: events.Listener) -> str:
    """Set each row's scores, against the first run's photos. Return the verdict, or why there is none."""
    first = rows[0].run
    if any(row.run.record.photo_hashes.isdisjoint(first.record.photo_hashes) for row in rows):
        return "There are no scores, since these runs learned from different photos."
    if not all(_subject_of(row.run) for row in rows):
        return "There are no scores, since they rate a subject, and not every run has a prompt that names one."
    try:
        photos = references(first.path, first.record).subject
        dino = fetch_dino()
    except UserError as error:
        return f"There are no scores. {error}"
    # Drift counts for all or for none: a run without prior preservation drifts most.
    class_prompts = [row.run.job.all_concepts[0].class_prompt for row in rows]
    class_prompt = next((prompt for prompt in class_prompts if prompt), None)

    base_samples: dict[str, Drawn] = {}
    to_rate = []
    for row in with_progress(rows, Stage.SCORING, listener):
        run = row.run
        like = _settings_source(run, first)
        orders = evaluate.orders_for(_subject_of(run), class_prompt, like._sampler, _SCORED_PICTURES)
        key = digest(run.record.base.identity, orders)
        if not base_samples:  # the photos need to be embedded only once
            base_samples[key], photo_embeddings = evaluate.embed(run._sampler, None, orders, photos, dino, listener)
        elif key not in base_samples:
            base_samples[key], _ = evaluate.embed(run._sampler, None, orders, [], dino, listener)
        weights = run.export(row.step, on_event=without_progress(listener))
        samples, _ = evaluate.embed(run._sampler, weights, orders, [], dino, listener)
        to_rate.append((row.step, samples, base_samples[key]))

    all_scores, measure = rate_each(photo_embeddings, to_rate)
    for row, scores in zip(rows, all_scores, strict=True):
        row.scores = scores
    return f"{_verdict(rows)} Likeness and drift are measured by {measure}."


def _verdict(rows: list[ComparedRun]) -> str:
    named_scores: list[tuple[str, Any]] = [(row.name, row.scores) for row in rows]
    best_name, top = max(named_scores, key=lambda pair: pair[1].score)
    close = []
    for name, scores in named_scores:
        if scores is not top and (are_close(scores, top) or scores.score == top.score):
            close.append(name)
    verdict = f"{best_name} scores best: {top.score:.2f} ± {top.error:.2f}."
    if close:
        verdict += f" Too close to tell apart from it: {', '.join(close)}."
    return verdict


def _heading(row: ComparedRun, rows: list[ComparedRun]) -> str:
    if row is _best(rows):
        return f"{row.label} (scores best)"
    return row.label


def _best(rows: Sequence[ComparedRun]) -> ComparedRun | None:
    scored = [(row.scores.score, row) for row in rows if row.scores]
    if not scored:
        return None
    _, best = max(scored, key=lambda pair: pair[0])
    return best
