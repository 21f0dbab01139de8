"""Score a run's kept steps, from the kernel's side: choose the pictures, and collect their embeddings."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.data.check import check_photos
from nbtrain.events import Stage
from nbtrain.kernel.progress import without_progress
from nbtrain.kernel.run_tasks import RunTasks
from nbtrain.models.helpers import fetch_dino
from nbtrain.runs.kept_photos import with_kept_photos
from nbtrain.runs.likeness import Looks
from nbtrain.runs.metrics import Drawn, rate
from nbtrain.runs.scores import Scores
from nbtrain.tasks import Embed, SampleOrder

PLACES = ("on the beach", "in the snow", "in the forest", "at night", "on the moon", "in the desert")
_MOST_PHOTOS = 64


def score(tasks: RunTasks, weights: dict[int, Path | None], count: int, listener: events.Listener) -> Scores:
    """`weights` starts with step 0, the base model. Every step draws the same prompts from the same seeds."""
    job, side = with_kept_photos(tasks.job.replace(output=tasks.run), tasks.record), tasks.record.resolution
    each = max(1, count // len(PLACES))
    orders, photos = _orders(job, side, each), _photos(job, side)
    dino = fetch_dino()
    subject, total = each * len(PLACES), sum(order.count for order in orders)
    listener(
        events.Notice(
            f"Scoring draws {total * len(weights)} pictures, which takes {tasks.duration(total * len(weights))}."
        )
    )
    looks = {}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "looks.npz")
        for done, (step, path) in enumerate(weights.items()):
            listener(events.Progress(Stage.SCORING, done, len(weights)))
            request = functools.partial(Embed, orders=orders, photos=[] if step else photos, dino=dino, file=file)
            tasks.draw(request, side, path, without_progress(listener))
            with np.load(file) as arrays:
                looks[step] = Looks(arrays["embeddings"], arrays["thumbnails"] / np.float32(255))
    listener(events.Progress(Stage.SCORING, len(weights), len(weights)))
    return rate(
        looks[0][total:], {step: Drawn(one[:subject], one[subject:total], len(PLACES)) for step, one in looks.items()}
    )


def _orders(job: Job, side: int, each: int) -> list[SampleOrder]:
    concept = job.all_concepts[0]
    if not concept.prompt:
        raise UserError("Scoring rates a subject, and this job has no prompt that names one. Use run.compare().")
    prompts = [(f"{concept.prompt} {place}", each) for place in PLACES]
    prompts += [(concept.class_prompt, each * len(PLACES) // 2)] if concept.class_prompt else []
    plain: dict[str, Any] = {
        "step": 0,
        "strength": 1,
        "negative_prompt": None,
        "steps": job.sample_steps,
        "guidance": job.guidance,
    }
    return [
        SampleOrder(prompt=prompt, count=count, seed=1000 * index, width=side, height=side, **plain)
        for index, (prompt, count) in enumerate(prompts, 1)
    ]


def _photos(job: Job, side: int) -> list[Image.Image]:
    report = check_photos(
        job.replace(class_images=None, generate_class_images=True, masks="off", crop_to_subject=False), side, None
    )
    own = [photo for photo in report.photos if photo.source == job.all_concepts[0].images]
    return [report.crop(photo) for photo in own[:: -(-len(own) // _MOST_PHOTOS)]]
