"""Hold, show and store a run's table of scores, and recommend a step."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from nbtrain.core.files import read_json, write_json
from nbtrain.core.run_folder import SCORES
from nbtrain.core.text import as_html, html_table, text_table
from nbtrain.runs import manifest
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.runs.safe_files import Say
from nbtrain.scoring.closeness import Closeness


@dataclass(frozen=True)
class Row:
    """One step's row in the table of scores."""

    columns: ClassVar[tuple[str, ...]] = ("DINOv2 cosine", "likeness", "follows prompt", "drift", "copying", "score")

    step: int
    similarity: float
    """The mean DINOv2 cosine between the pictures and the photos."""
    likeness: float
    """How much the pictures look like the subject, from 0 for the base model's to 1 for the photos."""
    follows_prompt: float
    """The share of pictures that show the place that their prompt names."""
    drift: float
    """How much likeness the pictures of the class have gained."""
    copying: float
    """The share of pictures that are nearly a copy of a photo."""
    score: float
    error: float
    """The standard error of `score`."""

    def cells(self) -> list[str]:
        """Return the row's text under each of `columns`."""
        numbers = (self.similarity, self.likeness, self.follows_prompt, self.drift, self.copying)
        return [*(f"{number:.2f}" for number in numbers), f"{self.score:.2f} ± {self.error:.2f}"]


def are_close(first: Row | Closeness, second: Row | Closeness) -> bool:
    """Return whether two scores differ by less than the standard error of their difference."""
    return bool(abs(first.score - second.score) < np.hypot(first.error, second.error))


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
    """A run's scores: a row for the base model, and one for each kept step. It shows itself as a table."""

    untrained: ClassVar[str] = "base"

    rows: list[Any]
    """The base model, as step 0, and then each kept step: each a `Row`, or for pairs a `Closeness`."""
    measure: str
    """The name of the measure that was used."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Scores:
        """Return the scores that `to_json` stored, as `PairScores` if the run has pairs."""
        if "psnr" in stored["rows"][0]:
            return PairScores([Closeness(**row) for row in stored["rows"]], stored["measure"])
        return cls([Row(**row) for row in stored["rows"]], stored["measure"])

    def save(self, history: History, say: Say) -> None:
        """Write the scores to the run's folder. `say` is given any notice about that."""
        run = history.folders[0]
        step = self.rows[-1].step
        for earlier in history.copies[0].entries:
            if earlier.kind == "scores":
                earlier.save()  # format 1 has none on disk, and its file would pass for the user's
        entry = Entry(
            run=run, kind="scores", name=SCORES, segment_id=history.require_record().segment_at(step).id, step=step
        )
        manifest.publish(entry, lambda file: write_json(file, self.to_json()), say)

    def to_json(self) -> dict[str, Any]:
        """Return the rows, the measure, the best step and the reason for it, as JSON data."""
        return asdict(self) | {"best": self.best.step, "reason": self.best.reason}

    @property
    def best(self) -> Best:
        """Return the step with the highest score, with a comparison to the last step as its reason."""
        trained = self.rows[1:]
        top = max(trained, key=lambda row: row.score)
        last = trained[-1]
        close = [str(row.step) for row in trained if row is not top and are_close(row, top)]
        best = Best(top.step)
        if top is last:
            verdict = "It is the last one, so more steps may be better still."
        elif str(last.step) in close or f"{last.score:.2f}" == f"{top.score:.2f}":
            verdict = "The last step is about as good."
        else:
            verdict = f"The last step scores {last.score:.2f}, {self._why_last_is_worse(top, last)}."
        best.reason = f"Step {top.step} scores best: {top.score:.2f} ± {top.error:.2f}. {verdict}"
        if close:
            best.reason += f" Too close to tell apart from it: {', '.join(close)}."
        return best

    def __repr__(self) -> str:
        return f"{text_table(self._table())}\n{self._footer()}"

    def _repr_html_(self) -> str:
        return f"{html_table(self._table())}<p>{as_html(self._footer())}</p>"

    def _why_last_is_worse(self, top: Any, last: Any) -> str:
        worse = {
            "looks less like the subject": top.likeness - last.likeness,
            "follows the prompt less": top.follows_prompt - last.follows_prompt,
            "pulls the class toward the subject": last.drift - top.drift,
            "copies the photos more": last.copying - top.copying,
        }
        return f"mainly because it {max(worse, key=lambda reason: worse[reason])}"

    def _footer(self) -> str:
        return f"{self.best.reason} Likeness and drift are measured by {self.measure}."

    def _table(self) -> list[list[str]]:
        rows = [[str(row.step or self.untrained), *row.cells()] for row in self.rows]
        return [["step", *self.rows[0].columns], *rows]


class PairScores(Scores):
    """The scores of a run that learned from pairs. Its first row is that of the unchanged sources."""

    untrained = "source"

    def _why_last_is_worse(self, top: Any, last: Any) -> str:
        return "since it is further from the truth"

    def _footer(self) -> str:
        return f"{self.best.reason} A score is the gain in dB of {self.measure}."


def stored_scores(history: History) -> Scores | None:
    """Return the run's saved scores if they cover exactly its present steps, and otherwise None."""
    for entry in history.entries("scores", history.step):
        with suppress(OSError, ValueError, LookupError, TypeError):
            scores = Scores.from_json(read_json(entry.path))
            if entry.is_intact() and [row.step for row in scores.rows] == [0, *history.steps]:
                return scores
    return None
