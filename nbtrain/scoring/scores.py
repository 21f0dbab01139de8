"""Hold, show and store a run's table of scores, with its verdict."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.files import read_json, write_json
from nbtrain.core.run_folder import SCORES
from nbtrain.core.text import as_html, html_table, text_table
from nbtrain.runs import manifest
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.runs.safe_files import Say
from nbtrain.scoring import verdicts
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.rows import Row, are_close, with_error
from nbtrain.scoring.verdicts import Conclusion, NextStep, Training, Verdict


class Best(int):
    """The number of the recommended step, which can be given as `step=`. `reason` says why it was chosen."""

    reason: str

    @property
    def step(self) -> int:
        """Return the step as a plain integer."""
        return int(self)

    def __repr__(self) -> str:
        return self.reason


@dataclass(frozen=True, repr=False)
class Scores:
    """A run's scores and its verdict. It shows itself as a table, with a row for the base model and each step."""

    untrained: ClassVar[str] = "base"

    rows: list[Any]
    """The base model, as step 0, and then each scored step: each a `Row`, or for pairs a `Closeness`."""
    measure: str
    """The name of the measure that was used."""
    least_learned: list[str] = field(default_factory=list)
    """The photos that the run has learned least, by their file names and the least first."""
    training: Training = field(default_factory=Training)
    sheet: Image.Image | None = field(default=None, compare=False)
    """Some of the pictures that were scored, with a row for each step. It is not stored."""
    least_learned_photos: list[Image.Image] = field(default_factory=list, compare=False)
    """Small copies of the photos in `least_learned`. They are not stored."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Scores:
        """Return the scores that `to_json` stored, as `PairScores` if the run has pairs."""
        rest = (stored["measure"], stored.get("least_learned", []), Training(**stored.get("training", {})))
        if "psnr" in stored["rows"][0]:
            return PairScores([Closeness(**row) for row in stored["rows"]], *rest)
        return cls([Row(**row) for row in stored["rows"]], *rest)

    def save(self, history: History, say: Say) -> None:
        """Write the scores to the run's folder. `say` is given any notice about that."""
        run = history.folders[0]
        step = self.rows[-1].step
        for earlier in history.copies[0].entries:
            if earlier.kind == "scores":
                earlier.save()  # if it is only in memory, its file would pass for the user's
        entry = Entry(
            run=run, kind="scores", name=SCORES, segment_id=history.require_record().segment_at(step).id, step=step
        )
        manifest.publish(entry, lambda file: write_json(file, self.to_json()), say)

    def to_json(self) -> dict[str, Any]:
        """Return the rows, the verdict with its evidence and advice, and any best step, as JSON data."""
        best = self.best
        return {
            "rows": [asdict(row) for row in self.rows],
            "measure": self.measure,
            "best": best.step if best else None,
            "reason": best.reason if best else self.evidence,
            "verdict": self.verdict,
            "evidence": self.evidence,
            "advice": self.advice,
            "least_learned": self.least_learned,
            "training": asdict(self.training),
        }

    @property
    def verdict(self) -> Verdict:
        """One of "learned_nothing", "undertrained", "good" and "overtrained"."""
        return self._conclusion().verdict

    @property
    def evidence(self) -> str:
        """One sentence that says what the verdict rests on."""
        return self._conclusion().evidence

    @property
    def advice(self) -> str:
        """The one thing to do next."""
        return self.next_step.advice

    @property
    def next_step(self) -> NextStep:
        """The advice as an `action`, with the `settings` to change."""
        return self._conclusion().next_step

    @property
    def best(self) -> Best | None:
        """The step with the highest score, or None unless that beats the untrained row by more than its error."""
        top = verdicts.recommended(self.rows)
        if not top:
            return None
        best = Best(top.step)
        best.reason = f"Step {top.step} scores best: {with_error(top)}."
        close = [str(row.step) for row in self.rows[1:] if row is not top and are_close(row, top)]
        if close:
            best.reason += f" Too close to tell apart from it: {', '.join(close)}."
        return best

    def __repr__(self) -> str:
        return "\n".join([text_table(self._table()), *self._remarks(), self._verdict_in_words()])

    def _repr_html_(self) -> str:
        page = f"<p><b>{as_html(self._verdict_in_words())}</b></p>{html_table(self._table())}"
        page += f"<p>{as_html(' '.join(self._remarks()))}</p>"
        page += pictures.html_grid(list(zip(self.least_learned_photos, self.least_learned, strict=False)), 96)
        if self.sheet:
            page += f'<img alt="checkpoints side by side" style="max-width:100%" src="{pictures.data_url(self.sheet)}">'
        return page

    def _conclusion(self) -> Conclusion:
        return verdicts.of_subject(self.rows, self.training)

    def _verdict_in_words(self) -> str:
        return f"Verdict: {self.verdict.replace('_', ' ')}. {self.evidence} {self.advice}"

    def _remarks(self) -> list[str]:
        remarks = [self._about_the_measure()]
        if self.best:
            remarks.append(self.best.reason)
        if self.least_learned:
            remarks.append(f"It has learned least from {', '.join(self.least_learned)}.")
        return remarks

    def _about_the_measure(self) -> str:
        return f"Likeness and drift are measured by {self.measure}."

    def _table(self) -> list[list[str]]:
        rows = [[str(row.step or self.untrained), *row.cells()] for row in self.rows]
        return [["step", *self.rows[0].columns], *rows]


class PairScores(Scores):
    """The scores of a run that learned from pairs. Its first row is that of the unchanged sources."""

    untrained = "source"

    def _conclusion(self) -> Conclusion:
        return verdicts.of_pairs(self.rows, self.training)

    def _about_the_measure(self) -> str:
        return f"A score is the gain in dB of {self.measure}."


def stored_scores(history: History) -> Scores | None:
    """Return the run's saved scores if they reach its last step and all their steps are there, and otherwise None."""
    for entry in history.entries("scores", history.step):
        with suppress(OSError, ValueError, LookupError, TypeError):
            scores = Scores.from_json(read_json(entry.path))
            if entry.is_intact() and {row.step for row in scores.rows[1:]} <= set(history.steps):
                return scores
    return None
