"""`HeldOutPairs`: score and show what a run that learned from pairs makes of sources it has not seen."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.core.text import counted
from nbtrain.events import Stage
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.kernel.sampling.evaluate import tile_side
from nbtrain.kernel.sampling.references import references
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.scoring import closeness
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.scores import PairScores

Rows = list[tuple[str, list[Image.Image]]]
FEWEST_SHOWN = 4


class HeldOutPairs:
    """Up to `most` of a run's held-out pairs, or of its training pairs if it held none out.

    Any `prompts` take the place of the pairs' own captions, in turn.
    """

    def __init__(self, sampler: RunSampler, most: int, prompts: str | Sequence[str] | None = None) -> None:
        stored = references(sampler.run, sampler.record)
        self.pairs = stored.pairs[:most]
        self.are_held_out = stored.are_held_out
        self.sources = [pair.source for pair in self.pairs]
        self.truths = [pair.truth for pair in self.pairs]
        self.prompts = [pair.caption for pair in self.pairs]
        if isinstance(prompts, str):
            prompts = [prompts]
        given = list(prompts or ())
        if given:
            self.prompts = [given[index % len(given)] for index in range(len(self.pairs))]

    def results(
        self, sampler: RunSampler, weights: Path | None, seed: int, listener: events.Listener
    ) -> list[Image.Image]:
        """Return the picture that these weights make of each source."""
        results = []
        with tempfile.TemporaryDirectory() as scratch:
            for index, (source, prompt) in enumerate(zip(self.sources, self.prompts, strict=True)):
                order = sampler.order(prompt, 1, seed + index, size=source.size, source=source)
                [path] = sampler.sample(order, weights, (), without_progress(listener), Path(scratch), "pair")
                results.append(pictures.load(Path(path)))
        return results

    def rate(self, step: int, results: list[Image.Image]) -> Closeness:
        """Return how close a step's results come to the true pictures."""
        return closeness.rate(step, results, self.sources, self.truths)

    def score(self, sampler: RunSampler, weights: dict[int, Path], listener: events.Listener) -> PairScores:
        """Score each step's weights. The row of step 0 rates the sources as they are."""
        total = len(self.pairs) * len(weights)
        listener(events.Notice(f"Scoring draws {total} pictures, which takes {sampler.duration(total)}."))
        rows = [self.rate(0, self.sources)]
        for step, path in with_progress(weights.items(), Stage.SCORING, listener):
            rows.append(self.rate(step, self.results(sampler, path, 0, listener)))
        return PairScores(rows, self.measure)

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
