"""Turn a run's scores into a verdict, with one sentence of evidence and one thing to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.runs.record import Record
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.rows import AnyRow, Row, beats, with_error
from nbtrain.settings.defaults import Facts, choose_defaults

Verdict = Literal["learned_nothing", "undertrained", "good", "overtrained"]

# docs/measurements.md says how often these limits give the right verdict.
ENOUGH_LIKENESS = 0.5
LEAST_FOLLOWING = 0.75
MOST_COPYING = 0.3
MOST_DRIFT = 0.5
_MORE_STEPS = 1.5
_HIGHER_RATE = 3


@dataclass(frozen=True)
class Training:
    """What the advice needs to know of a run."""

    planned_steps: int = 0
    """The job's steps, or the usual number for such a job if that is more."""
    learning_rate: float | None = None
    """None if the optimizer finds its own."""


@dataclass(frozen=True)
class NextStep:
    """The one thing to do. A notebook offers it as a button."""

    action: Literal["train_on", "go_back", "try_again", "use_it"]
    advice: str
    settings: dict[str, Any] = field(default_factory=dict)
    """For `train_on` and `try_again`, what to change in the job."""


@dataclass(frozen=True)
class Conclusion:
    """What a run's scores come to."""

    verdict: Verdict
    evidence: str
    next_step: NextStep


def training_of(record: Record) -> Training:
    """Return what the advice needs to know of the run with this record."""
    facts = Facts(FAMILIES[record.base.family])
    usual_steps = choose_defaults(record.job, facts)["steps"].value
    rate = None if record.job["optimizer"] == "prodigy" else record.job["learning_rate"]
    return Training(max(usual_steps, record.job["steps"]), rate)


def recommended(rows: Sequence[AnyRow]) -> AnyRow | None:
    """Return the row with the highest score, if that beats the first row, the untrained one, by more than its error."""
    top = max(rows[1:], key=lambda row: row.score)
    return top if beats(top, rows[0]) else None


def of_subject(rows: Sequence[Row], training: Training) -> Conclusion:
    """Return the conclusion for a subject. It is about the last step."""
    base = rows[0]
    last = rows[-1]
    best = recommended(rows)
    harm = _harm_in(last)
    if best and beats(best, last):
        evidence = f"Step {best.step} scores {with_error(best)}, and the last step only {with_error(last)}"
        if harm:
            evidence += f": {harm}"
        return Conclusion("overtrained", f"{evidence}.", _go_back(best.step))
    if harm:
        next_step = _try_shorter(last.step)
        unharmed = [row for row in rows[1:] if not _harm_in(row) and beats(row, base)]
        if best and best in unharmed:
            next_step = _go_back(best.step)
        return Conclusion("overtrained", f"At the last step, {harm}.", next_step)
    if not best:
        top = max(rows[1:], key=lambda row: row.score)
        evidence = f"No step beats the base model: the highest score is {with_error(top)}, against {with_error(base)}."
        return Conclusion("learned_nothing", evidence, _after_learning_nothing(last.step, training))
    likeness = f"{last.likeness:.2f}, against {base.likeness:.2f} for the base model and 1 for your photos"
    if last.likeness < ENOUGH_LIKENESS:
        evidence = f"The last step's likeness is only {likeness}."
        return Conclusion("undertrained", evidence, _train_on(last.step, training))
    evidence = f"The last step follows the prompt, and its likeness is {likeness}."
    return Conclusion("good", evidence, _use_it(best.step))


def of_pairs(rows: Sequence[Closeness], training: Training) -> Conclusion:
    """Return the conclusion for pairs, whose first row is that of the unchanged sources."""
    last = rows[-1]
    top = max(rows[1:], key=lambda row: row.score)
    best = recommended(rows)
    if top.error is None and top.score > 0:
        evidence = f"Step {top.step} gains {top.score:.2f} dB over the source, but one pair gives no error bar."
        if last.step < training.planned_steps:  # so weak a sign is no reason to stop early
            return Conclusion("undertrained", evidence, _train_on(last.step, training))
        advice = "Try the run on pictures of your own. To get a recommendation, train with held_out = 4 or more."
        return Conclusion("good", evidence, NextStep("use_it", advice))
    if not best:
        evidence = f"No step comes closer to the truth than the source does: the best gain is {with_error(top)} dB."
        return Conclusion("learned_nothing", evidence, _after_learning_nothing(last.step, training))
    if beats(best, last):
        evidence = f"Step {best.step} gains {with_error(best)} dB, and the last step only {with_error(last)}."
        return Conclusion("overtrained", evidence, _go_back(best.step))
    before = rows[-2]
    if before.step and beats(last, before):
        evidence = f"The gain was still rising at the end, from {before.score:.2f} to {with_error(last)} dB."
        return Conclusion("undertrained", evidence, _train_on(last.step, training))
    return Conclusion("good", f"Step {best.step} gains {with_error(best)} dB over the source.", _use_it(best.step))


def _harm_in(row: Row) -> str:
    """Return, in words, the first sign of too much training that the row shows, or an empty string."""
    if row.copying > MOST_COPYING:
        return f"{row.copying:.0%} of the pictures copy a photo"
    if row.follows_prompt < LEAST_FOLLOWING:
        return f"only {row.follows_prompt:.0%} of the pictures show the place that the prompt names"
    if row.drift > MOST_DRIFT:
        return f"others of the class have turned {row.drift:.0%} of the way into your subject"
    return ""


def _after_learning_nothing(step: int, training: Training) -> NextStep:
    if step < training.planned_steps or not training.learning_rate:
        return _train_on(step, training)
    rate = float(f"{min(1, _HIGHER_RATE * training.learning_rate):.2g}")
    return NextStep("try_again", f"Try again with learning_rate = {rate:g}.", {"learning_rate": rate})


def _train_on(step: int, training: Training) -> NextStep:
    steps = training.planned_steps
    if step >= steps:
        steps = math.ceil(_MORE_STEPS * step)
    return NextStep("train_on", f"Train on, with steps = {steps}.", {"steps": steps})


def _try_shorter(step: int) -> NextStep:
    steps = max(1, step // 2)
    return NextStep("try_again", f"Try again with steps = {steps}.", {"steps": steps})


def _go_back(step: int) -> NextStep:
    return NextStep("go_back", f"Go back to step {step}: sample, export or push that one.")


def _use_it(step: int) -> NextStep:
    return NextStep("use_it", f"Try step {step} with prompts of your own, and publish it.")
