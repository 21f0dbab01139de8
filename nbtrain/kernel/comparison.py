"""`compare`: several runs in one grid, from the same seeds, and their scores by one measure."""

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
from nbtrain.kernel import evaluate
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.kernel.references import references
from nbtrain.kernel.run import Run
from nbtrain.kernel.trial_pairs import FEWEST_SHOWN, TrialPairs
from nbtrain.models.helpers import fetch_dino
from nbtrain.projects.attempts import attempts_beside, names_of
from nbtrain.runs.differences import differences, in_words
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.metrics import Drawn, rate_each
from nbtrain.scoring.scores import Row, are_close

_SCORED_PICTURES = 12


@dataclass
class Entrant:
    run: Run
    step: int
    name: str
    settings: dict[str, Any]
    """Its values of those that differ between the runs."""
    scores: Row | Closeness | None = None

    @property
    def label(self) -> str:
        return f"{self.name}, step {self.step}" + (f": {in_words(self.settings)}" if self.settings else "")


class Comparison(pictures.OwnPicture):
    """The grid, as a PIL image. `rows` has each run with its label and scores, and `best` the run that scores best."""

    def __init__(self, grid: Image.Image | None = None, rows: Sequence[Entrant] = (), verdict: str = "") -> None:
        super().__init__(grid)
        self.rows, self.verdict = list(rows), verdict

    @property
    def labels(self) -> list[str]:
        return [row.label for row in self.rows]

    @property
    def best(self) -> Run | None:
        best = _best(self.rows)
        return best.run if best else None

    def to_json(self) -> dict[str, Any]:
        rows = [
            {
                "run": str(row.run.path),
                "step": row.step,
                "settings": row.settings,
                "scores": row.scores and asdict(row.scores),
            }
            for row in self.rows
        ]
        return {"runs": rows, "best": self.best and str(self.best.path), "reason": self.verdict}

    def __repr__(self) -> str:
        return "\n".join(filter(None, [*self.labels, text_table(self._table()) if self.best else "", self.verdict]))

    def _repr_html_(self) -> str:
        image = f'<img alt="the runs side by side" style="max-width:100%" src="{pictures.data_url(self)}">'
        return f"{image}{html_table(self._table()) if self.best else ''}<p>{as_html(self.verdict)}</p>"

    def _table(self) -> list[list[str]]:
        scored = [[row.name, str(row.step), *row.scores.cells()] for row in self.rows if row.scores]
        return [["run", "step", *next(row.scores.columns for row in self.rows if row.scores)], *scored]


def compare(
    runs: Any, prompts: str | Sequence[str] | None, count: int, seed: int, score: bool, listener: events.Listener
) -> Comparison:
    entrants = _entrants(runs)
    first = entrants[0].run
    for entrant in entrants:
        entrant.run._require_own_base()
    if any(entrant.run.job.has_pairs for entrant in entrants):
        return _on_pairs(entrants, prompts, count, seed, score, listener)
    texts = evaluate.prompts_to_compare(first.job, prompts)
    # Each distinct base model gets a row too. Runs of one base come together, so that it is loaded once.
    by_base: dict[str, list[Entrant]] = {}
    for entrant in entrants:
        by_base.setdefault(entrant.run.record.base.identity, []).append(entrant)
    drawn: list[tuple[Entrant, bool, list[Image.Image]]] = []
    total = len(entrants) + len(by_base)
    for group in by_base.values():
        for entrant, is_base in [(group[0], True), *((one, False) for one in group)]:
            listener(events.Progress(Stage.COMPARING, len(drawn), total))
            like = _sampled_like(entrant.run, first)
            options: dict[str, Any] = {"base": is_base, "step": entrant.step, "on_event": without_progress(listener)}
            options |= {"size": like.record.resolution, "steps": like.job.sample_steps, "guidance": like.job.guidance}
            own = texts if prompts else [_in_own_words(text, first, entrant.run) for text in texts]
            drawn.append(
                (entrant, is_base, [one for text in own for one in entrant.run.sample(text, count, seed, **options)])
            )
    listener(events.Progress(Stage.COMPARING, total, total))
    verdict = _scored(entrants, listener) if score else ""
    best = _best(entrants)

    def heading(entrant: Entrant, is_base: bool) -> str:
        if is_base:
            return "Base model" + (f" of {entrant.name}" if len(by_base) > 1 else "")
        return f"{entrant.label} (scores best)" if entrant is best else entrant.label

    rows = [(heading(entrant, is_base), images) for entrant, is_base, images in drawn]
    return Comparison(
        pictures.labelled_rows(rows, 128 if first.record.resolution <= 128 else 256, texts), entrants, verdict
    )


def _on_pairs(
    entrants: list[Entrant],
    prompts: str | Sequence[str] | None,
    count: int,
    seed: int,
    score: bool,
    listener: events.Listener,
) -> Comparison:
    """Every run is given the first one's held-out sources."""
    first, shown = entrants[0].run, max(count, FEWEST_SHOWN)
    if plain := [entrant.name for entrant in entrants if not entrant.run.job.has_pairs]:
        raise UserError(f"{plain[0]} did not learn from pairs, and the others did. Compare each kind on its own.")
    pairs, results = TrialPairs(first._tasks, max(shown, _SCORED_PICTURES * score), prompts), []
    for entrant in with_progress(entrants, Stage.COMPARING, listener):
        weights = entrant.run.export(entrant.step, on_event=without_progress(listener))
        results.append(pairs.results(entrant.run._tasks, weights, seed, listener))
        entrant.scores = pairs.rated(entrant.step, results[-1]) if score else None
    verdict = f"{_verdict(entrants)} A score is the gain in dB of {pairs.measure}." if score else ""
    if score and len({(one.run.record.photos_mark, one.run.job.held_out) for one in entrants}) > 1:
        verdict += f" They are those of {entrants[0].name}, and the others may have trained on them."
    labels = [f"{one.label} (scores best)" if one is _best(entrants) else one.label for one in entrants]
    return Comparison(pairs.sheet(list(zip(labels, results, strict=True)), shown), entrants, verdict)


def _entrants(runs: Any) -> list[Entrant]:
    is_one = isinstance(runs, str) or not isinstance(runs, Iterable) or _is_with_step(runs)
    chosen: list[tuple[Run, int]] = []
    items: list[Any] = runs.attempts if isinstance(runs, Run) else [runs] if is_one else list(runs)
    for item in items:
        one, step = item if _is_with_step(item) else (item, None)
        for run in _opened(one):
            if not run.step and is_one:  # an attempt that never got going
                continue
            if not run.step or step not in (None, *run.steps):
                raise UserError(f"{run.path} has no such saved step. It has {run.steps or 'none'}.")
            chosen.append((run, run.step if step is None else int(step)))
    if not chosen:
        raise UserError(
            "There is no run with a saved step to compare. Give runs, their folders, or a project's folder."
        )
    names = names_of([run.path for run, _ in chosen])
    settings = differences([run._history().record_at(step) for run, step in chosen])
    return [Entrant(run, step, name, own) for (run, step), name, own in zip(chosen, names, settings, strict=True)]


def _opened(one: Any) -> list[Run]:
    if isinstance(one, Run):
        return [one]
    if not isinstance(one, str | os.PathLike):
        raise UserError(f"Expected a Run or its folder, not a {type(one).__name__}. For a job, pass job.output.")
    folder = Path(clean_location(one)).absolute()
    if (folder / RECORD).is_file():
        return [Run(folder)]
    inside = attempts_beside(folder / "run") if (folder / FORM).is_file() else []
    return [Run(path) for path in inside or sorted(file.parent for file in folder.glob(f"*/{RECORD}")) or [folder]]


def _is_with_step(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int)


def _sampled_like(run: Run, first: Run) -> Run:
    """A seed gives the same noise only at the same size. Another family needs its own settings."""
    return first if run.record.base.family == first.record.base.family else run


def _subject_of(run: Run) -> str | None:
    return subject_prompt(run.job, run.job.all_concepts[0])


def _in_own_words(text: str, first: Run, run: Run) -> str:
    """Runs may call their subject by different names."""
    theirs, own = _subject_of(first), _subject_of(run)
    return text.replace(theirs, own) if theirs and own else text


def _scored(entrants: list[Entrant], listener: events.Listener) -> str:
    """Give each its scores, against the first one's photos. Returns the verdict, or why there is none."""
    first = entrants[0].run
    photos_in = [one.run.record.photo_hashes for one in entrants]
    if any(photos.isdisjoint(photos_in[0]) for photos in photos_in):
        return "There are no scores, since these runs learned from different photos."
    if not all(_subject_of(one.run) for one in entrants):
        return "There are no scores, since they rate a subject, and not every run has a prompt that names one."
    try:
        photos, dino = references(first.path, first.record).subject, fetch_dino()
    except UserError as error:
        return f"There are no scores. {error}"
    # Drift counts for all or for none: a run without prior preservation drifts most.
    class_prompt = next(filter(None, (one.run.job.all_concepts[0].class_prompt for one in entrants)), None)
    bases: dict[str, Drawn] = {}
    steps, of_photos = [], []
    for entrant in with_progress(entrants, Stage.SCORING, listener):
        run, prompt = entrant.run, _subject_of(entrant.run)
        orders = evaluate.orders_for(prompt, class_prompt, _sampled_like(run, first)._tasks, _SCORED_PICTURES)
        key = digest(run.record.base.identity, orders)
        if key not in bases:
            bases[key], looks = evaluate.look(run._tasks, None, orders, [] if bases else photos, dino, listener)
            of_photos.append(looks)
        weights = run.export(entrant.step, on_event=without_progress(listener))
        steps.append((entrant.step, evaluate.look(run._tasks, weights, orders, [], dino, listener)[0], bases[key]))
    rows, measure = rate_each(of_photos[0], steps)
    for entrant, row in zip(entrants, rows, strict=True):
        entrant.scores = row
    return f"{_verdict(entrants)} Likeness and drift are measured by {measure}."


def _verdict(entrants: list[Entrant]) -> str:
    rows: list[tuple[str, Any]] = [(one.name, one.scores) for one in entrants]
    best, top = max(rows, key=lambda pair: pair[1].score)
    close = [name for name, row in rows if row is not top and (are_close(row, top) or row.score == top.score)]
    verdict = f"{best} scores best: {top.score:.2f} ± {top.error:.2f}."
    return verdict + (f" Too close to tell apart from it: {', '.join(close)}." if close else "")


def _best(entrants: Sequence[Entrant]) -> Entrant | None:
    scored = [(one.scores.score, one) for one in entrants if one.scores]
    return max(scored, key=lambda pair: pair[0])[1] if scored else None
