"""`TrialPairs`: a run's held-out pairs, and what its steps make of their sources."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from nbtrain import events
from nbtrain.core import pictures
from nbtrain.events import Stage
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.kernel.references import references
from nbtrain.kernel.run_tasks import RunTasks
from nbtrain.scoring import closeness
from nbtrain.scoring.closeness import Closeness
from nbtrain.scoring.scores import PairScores

Rows = list[tuple[str, list[Image.Image]]]
FEWEST_SHOWN = 4


class TrialPairs:
    def __init__(self, tasks: RunTasks, most: int, prompts: str | Sequence[str] | None = None) -> None:
        """`prompts` take the place of the pairs' own captions, in turn."""
        stored = references(tasks.run, tasks.record)
        self.pairs = stored.pairs[:most]
        self.are_held_out = stored.are_held_out
        self.sources = [pair.source for pair in self.pairs]
        self.truths = [pair.truth for pair in self.pairs]
        given = [prompts] if isinstance(prompts, str) else list(prompts or ())
        self.prompts = [given[at % len(given)] if given else pair.caption for at, pair in enumerate(self.pairs)]

    def results(self, tasks: RunTasks, weights: Path | None, seed: int, listener: events.Listener) -> list[Image.Image]:
        found = []
        with tempfile.TemporaryDirectory() as scratch:
            for index, (source, prompt) in enumerate(zip(self.sources, self.prompts, strict=True)):
                settings = {"prompt": prompt, "count": 1, "seed": seed + index, "strength": 1, "negative_prompt": None}
                order = tasks.order(source.size, None, None, (), source, **settings)
                [path] = tasks.sample(order, weights, (), without_progress(listener), folder=Path(scratch), name="pair")
                found.append(pictures.load(Path(path)))
        return found

    def rated(self, step: int, results: list[Image.Image]) -> Closeness:
        return closeness.rate(step, results, self.sources, self.truths)

    def score(self, tasks: RunTasks, weights: dict[int, Path], listener: events.Listener) -> PairScores:
        total = len(self.pairs) * len(weights)
        listener(events.Notice(f"Scoring draws {total} pictures, which takes {tasks.duration(total)}."))
        rows = [self.rated(0, self.sources)]
        for step, path in with_progress(weights.items(), Stage.SCORING, listener):
            rows.append(self.rated(step, self.results(tasks, path, 0, listener)))
        return PairScores(rows, self.measure)

    @property
    def measure(self) -> str:
        kind = "held-out" if self.are_held_out else "trained-on"
        return f"PSNR against the truth, on {len(self.pairs)} {kind} pair{'s' * (len(self.pairs) > 1)}"

    def sheet(self, rows: Rows, most: int | None = None) -> Image.Image:
        """The rows of results, between the sources and the truth."""
        heading = "Source" + ("" if self.are_held_out else " (these pairs were trained on)")
        framed = [(heading, self.sources), *rows, ("Truth", self.truths)]
        side = 128 if max(self.truths[0].size) <= 128 else 256
        return pictures.labelled_rows([(label, images[:most]) for label, images in framed], side, self.prompts[:most])
