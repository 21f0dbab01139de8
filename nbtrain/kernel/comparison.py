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
from nbtrain.core.run_folder import FORM, RECORD
from nbtrain.core.text import as_html, clean_location, html_table, text_table
from nbtrain.kernel.judges.catalog import judge_of
from nbtrain.kernel.judges.judge import Candidate
from nbtrain.kernel.run import Run
from nbtrain.projects.attempts import attempts_beside, names_of
from nbtrain.runs.differences import differences, in_words
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.rows import Row, are_close, with_error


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
    first = rows[0]
    for row in rows:
        row.run._require_own_base()
        if row.run.job.objective is not first.run.job.objective:
            raise UserError(
                f"{first.name} learned from {first.run.job.objective.noun}s, and {row.name} from"
                f" {row.run.job.objective.noun}s. Compare each kind on its own.",
                code="different_objectives",
            )

    candidates = [Candidate(row.run, row.step, row.name) for row in rows]
    judgement = judge_of(first.run.job).compare_runs(candidates, prompts, count, seed, score, listener)
    verdict = judgement.note
    if judgement.scores:
        for row, scores in zip(rows, judgement.scores, strict=True):
            row.scores = scores
        verdict = f"{_verdict(rows)} {judgement.note}"
    grid = judgement.make_grid([_heading(row, rows) for row in rows])
    return Comparison(grid, rows, verdict)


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
        for run in open_runs(run_or_folder):
            if not run.step and is_single:  # an attempt that never got going
                continue
            if not run.step:
                raise UserError(f"{run.path} has no saved step. Train it first.", code="no_such_step")
            if step not in (None, *run.steps):
                raise UserError(f"{run.path} has no step {step}. Choose one of {run.steps}.", code="no_such_step")
            if step is None:
                chosen.append((run, run.step))
            else:
                chosen.append((run, int(step)))
    if not chosen:
        raise UserError(
            "There is no run with a saved step to compare. Give runs, their folders, or a project's folder.",
            code="no_runs",
        )
    names = names_of([run.path for run, _ in chosen])
    settings = differences([run._history().record_at(step) for run, step in chosen])
    return [ComparedRun(run, step, name, own) for (run, step), name, own in zip(chosen, names, settings, strict=True)]


def open_runs(item: Any) -> list[Run]:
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


def _verdict(rows: list[ComparedRun]) -> str:
    named_scores: list[tuple[str, Any]] = [(row.name, row.scores) for row in rows]
    best_name, top = max(named_scores, key=lambda pair: pair[1].score)
    close = []
    for name, scores in named_scores:
        if scores is not top and are_close(scores, top):
            close.append(name)
    verdict = f"{best_name} scores best: {with_error(top)}."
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
