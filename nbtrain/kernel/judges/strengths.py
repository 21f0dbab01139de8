"""Draw one grid of a LoRA's checkpoints by its strengths."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.events import Listener, Stage
from nbtrain.kernel.judges.judge import JudgedRun, Prompts, tile_side
from nbtrain.kernel.judges.subject import prompts_to_compare
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.settings.job import Job

MOST_STRENGTHS = 10


def require_strengths(job: Job, strengths: Sequence[float]) -> None:
    """Raise `UserError` unless the job's run can be shown at these strengths."""
    if (
        job.dora
        or not job.training_method.has_frozen_base
        or not job.training_method.adapts_layers
        or job.objective.takes_source
    ):
        raise UserError(
            "A grid of strengths is for a plain LoRA of a subject or a style. Leave the strengths out.",
            code="takes_no_strengths",
        )
    is_a_list = isinstance(strengths, Sequence) and 1 <= len(strengths) <= MOST_STRENGTHS
    if not is_a_list or not all(isinstance(one, int | float) and math.isfinite(one) for one in strengths):
        raise UserError(
            f"strengths is a list of up to {MOST_STRENGTHS} numbers, such as [0.6, 0.8, 1].", code="invalid_strengths"
        )


def steps_by_strengths(
    run: JudgedRun,
    labels: dict[int, str],
    prompts: Prompts,
    strengths: Sequence[float],
    count: int,
    seed: int,
    listener: Listener,
) -> Image.Image:
    """Return a grid with a row for each step in `labels`, and `count` columns for each prompt and strength."""
    require_strengths(run.job, strengths)
    texts = prompts_to_compare(run.job, prompts)
    if not prompts:
        texts = texts[:1]
    columns = list(itertools.product(texts, strengths))
    quiet = without_progress(listener)
    rows = []
    for step, label in with_progress(labels.items(), Stage.COMPARING, listener):
        images: list[Image.Image] = []
        for text, strength in columns:
            images += run.sample(text, count, seed, base=False, step=step, strength=strength, on_event=quiet)
        rows.append((label, images))
    footer = [f"strength {strength:g}: {text}" for text, strength in columns]
    return pictures.labelled_rows(rows, tile_side(run.record.resolution), footer)
