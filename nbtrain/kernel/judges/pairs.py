"""Judge a run that learned from pairs by what it makes of sources that it has not seen."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.text import counted
from nbtrain.events import Stage
from nbtrain.kernel.judges.budget import Budget, spread
from nbtrain.kernel.judges.judge import (
    SCORED_PICTURES,
    Candidate,
    JudgedRun,
    Judgement,
    Prompts,
    step_labels,
    tile_side,
)
from nbtrain.kernel.judges.references import references
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.scoring import closeness
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.scores import PairScores, Scores
from nbtrain.settings.job import Job

Rows = list[tuple[str, list[Image.Image]]]
_FEWEST_SHOWN = 4


class PairsJudge:
    """Measures how close the results come to the true pictures."""

    def needs_base(self, job: Job) -> bool:
        """Return False for a whole model, since it is compared with its sources and not with its base."""
        return job.training_method.has_frozen_base

    def score(self, run: JudgedRun, steps: list[int], count: int, thorough: bool, listener: events.Listener) -> Scores:
        """Score steps on up to `count` pairs. The row of step 0 rates the sources as they are."""
        sampler = run._sampler
        pairs = HeldOutPairs(sampler, count)
        budget = Budget.of(sampler, steps[-1], sampler.job.sample_steps)
        scored = steps
        if not thorough:
            scored = spread(steps, budget.rows_of(len(pairs.sources)))
        listener(budget.notice(len(pairs.sources) * len(scored), scored, steps))

        results = {}
        for step in with_progress(scored, Stage.SCORING, listener):
            weights = run.export(step, on_event=without_progress(listener))
            results[step] = pairs.results(sampler, weights, 0, listener)
        rows = [pairs.rate(step, images) for step, images in ({0: pairs.sources} | results).items()]
        scores = PairScores(rows, pairs.measure)
        labelled = [(label, results[step]) for step, label in step_labels(scored, scores).items()]
        return replace(scores, sheet=pairs.sheet(labelled, _FEWEST_SHOWN))

    def compare_steps(
        self, run: JudgedRun, labels: dict[int, str], prompts: Prompts, count: int, seed: int, listener: events.Listener
    ) -> Image.Image:
        """Return each step's results, between the sources and the true pictures."""
        pairs = HeldOutPairs(run._sampler, max(count, _FEWEST_SHOWN), prompts)
        rows = []
        for step, label in with_progress(labels.items(), Stage.COMPARING, listener):
            weights = run.export(step, on_event=without_progress(listener))
            rows.append((label, pairs.results(run._sampler, weights, seed, listener)))
        return pairs.sheet(rows)

    def compare_runs(
        self,
        candidates: list[Candidate],
        prompts: Prompts,
        count: int,
        seed: int,
        score: bool,
        listener: events.Listener,
    ) -> Judgement:
        """Compare all candidates on the first one's held-out sources."""
        shown = max(count, _FEWEST_SHOWN)
        needed = shown
        if score:
            needed = max(shown, SCORED_PICTURES)
        pairs = HeldOutPairs(candidates[0].run._sampler, needed, prompts)

        results = []
        scores = []
        for candidate in with_progress(candidates, Stage.COMPARING, listener):
            weights = candidate.run.export(candidate.step, on_event=without_progress(listener))
            images = pairs.results(candidate.run._sampler, weights, seed, listener)
            results.append(images)
            if score:
                scores.append(pairs.rate(candidate.step, images))

        note = ""
        if score:
            note = f"A score is the gain in dB of {pairs.measure}."
            splits = {(candidate.run.record.photos_mark, candidate.run.job.held_out) for candidate in candidates}
            if len(splits) > 1:
                note += f" They are those of {candidates[0].name}, and the others may have trained on them."

        def make_grid(headings: list[str]) -> Image.Image:
            return pairs.sheet(list(zip(headings, results, strict=True)), shown)

        return Judgement(scores, note, make_grid)


class HeldOutPairs:
    """Up to `most` of a run's held-out pairs, or of its training pairs if it held none out.

    Any `prompts` take the place of the pairs' own captions, in turn.
    """

    def __init__(self, sampler: RunSampler, most: int, prompts: Prompts = None) -> None:
        stored = references(sampler.run, sampler.record)
        self.pairs = stored.pairs[:most]
        self.are_held_out = stored.are_held_out
        self.sources = [pair.source for pair in self.pairs]
        self.truths = [pair.truth for pair in self.pairs]
        self.prompts = [pair.caption for pair in self.pairs]
        if isinstance(prompts, str):
            prompts = [prompts]
        given = list(prompts or ())
        self.are_prompts_typed = bool(given)
        if given:
            self.prompts = [given[index % len(given)] for index in range(len(self.pairs))]

    def results(
        self, sampler: RunSampler, weights: Path | None, seed: int, listener: events.Listener
    ) -> list[Image.Image]:
        """Return the picture that these weights make of each source."""
        results = []
        with tempfile.TemporaryDirectory() as scratch:
            for index, (pair, prompt) in enumerate(zip(self.pairs, self.prompts, strict=True)):
                sources = [pair.source, *pair.references]
                order = sampler.order(prompt, 1, seed + index, size=pair.source.size, source=sources)
                order = order.model_copy(update={"is_typed": self.are_prompts_typed})
                [path] = sampler.sample(order, weights, (), without_progress(listener), Path(scratch), "pair")
                results.append(pictures.load(Path(path)))
        return results

    def rate(self, step: int, results: list[Image.Image]) -> Closeness:
        """Return how close a step's results come to the true pictures."""
        return closeness.rate(step, results, self.sources, self.truths)

    @property
    def measure(self) -> str:
        """What the scores measure, in words."""
        noun = "held-out pair" if self.are_held_out else "trained-on pair"
        return f"PSNR against the truth, on {counted(len(self.pairs), noun)}"

    def sheet(self, rows: Rows, most: int | None = None) -> Image.Image:
        """Return a grid of these rows of results, with the sources above and the true pictures below."""
        heading = "Source"
        if not self.are_held_out:
            heading += " (these pairs were trained on)"
        all_rows = [(heading, self.sources), *rows, ("Truth", self.truths)]
        shown = [(label, images[:most]) for label, images in all_rows]
        return pictures.labelled_rows(shown, tile_side(max(self.truths[0].size)), self.prompts[:most])
