"""Score a run's kept steps, from the kernel's side: choose the pictures, and collect their embeddings."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.remedies import Remedy
from nbtrain.data.captions.subject_prompts import subject_prompt
from nbtrain.events import Stage
from nbtrain.kernel.progress import with_progress, without_progress
from nbtrain.kernel.references import references
from nbtrain.kernel.run_tasks import RunTasks
from nbtrain.models.helpers import fetch_dino
from nbtrain.scoring.likeness import Looks
from nbtrain.scoring.metrics import Drawn, rate
from nbtrain.scoring.scores import Scores
from nbtrain.settings.job import Job
from nbtrain.tasks import Embed, SampleOrder

PLACES = ("on the beach", "in the snow", "in the forest", "at night", "on the moon", "in the desert")


def score(tasks: RunTasks, weights: dict[int, Path | None], count: int, listener: events.Listener) -> Scores:
    """`weights` starts with step 0, the base model. Every step draws the same prompts from the same seeds."""
    concept = tasks.job.all_concepts[0]
    orders = orders_for(subject_prompt(tasks.job, concept), concept.class_prompt, tasks, count)
    photos, dino = references(tasks.run, tasks.record).subject, fetch_dino()
    total = sum(order.count for order in orders) * len(weights)
    listener(events.Notice(f"Scoring draws {total} pictures, which takes {tasks.duration(total)}."))
    drawn, of_photos = {}, {}
    for step, path in with_progress(weights.items(), Stage.SCORING, listener):
        drawn[step], of_photos[step] = look(tasks, path, orders, [] if step else photos, dino, listener)
    return rate(of_photos[0], drawn)


def look(
    tasks: RunTasks,
    weights: Path | None,
    orders: list[SampleOrder],
    photos: list[Image.Image],
    dino: Path,
    listener: events.Listener,
) -> tuple[Drawn, Looks]:
    """How the orders' pictures look to DINOv2, and how the photos do."""
    subject, total = (sum(order.count for order in some) for some in (orders[: len(PLACES)], orders))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "looks.npz")
        request = functools.partial(Embed, orders=orders, photos=photos, dino=dino, file=file)
        tasks.draw(request, orders, weights, without_progress(listener))
        with np.load(file) as arrays:
            looks = Looks(arrays["embeddings"], arrays["thumbnails"] / np.float32(255))
    return Drawn(looks[:subject], looks[subject:total], len(PLACES)), looks[total:]


def prompts_to_compare(job: Job, prompts: str | Sequence[str] | None) -> list[str]:
    usual = [text for one in job.all_concepts for text in (subject_prompt(job, one), one.class_prompt) if text]
    chosen = [prompts] if isinstance(prompts, str) else list(prompts or job.preview_prompts or dict.fromkeys(usual))
    if not chosen:
        raise UserError(f"This job has captions but no prompt. {Remedy.GIVE_PROMPTS}")
    return chosen


def orders_for(subject: str | None, of_class: str | None, sampler: RunTasks, count: int) -> list[SampleOrder]:
    """The subject in each of the places, and then its class, with the size and settings of `sampler`."""
    each = max(1, count // len(PLACES))
    if not subject:
        raise UserError(f"Scoring rates a subject, and this job has no prompt that names one. {Remedy.COMPARE_INSTEAD}")
    prompts = [(f"{subject} {place}", each) for place in PLACES]
    prompts += [(of_class, each * len(PLACES) // 2)] if of_class else []
    return [
        sampler.order(
            None, None, None, (), prompt=prompt, count=count, seed=1000 * index, strength=1, negative_prompt=None
        )
        for index, (prompt, count) in enumerate(prompts, 1)
    ]
