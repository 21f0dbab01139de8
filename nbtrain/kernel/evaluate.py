"""Score a run's kept steps, from the kernel's side: choose the pictures, collect their embeddings, keep the result."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.files import read_json, write_json
from nbtrain.core.job import Job
from nbtrain.data.check import check_photos
from nbtrain.kernel.progress import without_progress
from nbtrain.kernel.run_tasks import RunTasks
from nbtrain.models import downloads
from nbtrain.models.base import HubLocation
from nbtrain.runs.kept_photos import with_kept_photos
from nbtrain.runs.likeness import Looks
from nbtrain.runs.scores import Drawn, Scores, rate
from nbtrain.tasks import SampleOrder

DINO = HubLocation("facebook/dinov2-small")
PLACES = ("on the beach", "in the snow", "in the forest", "at night", "on the moon", "in the desert")
FILE = "scores.json"
_MOST_PHOTOS = 64


def stored(run: Path, steps: list[int]) -> Scores | None:
    """The last scores, if they cover exactly these steps."""
    try:
        scores = Scores.from_json(read_json(run / FILE))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return scores if [row.step for row in scores.rows] == [0, *steps] else None


def score(errands: RunTasks, weights: dict[int, Path | None], count: int, listener: events.Listener) -> Scores:
    """`weights` starts with step 0, the base model. Every step draws the same prompts from the same seeds."""
    job, side = with_kept_photos(errands.job.replace(output=errands.run)), errands.record.resolution
    each = max(1, count // len(PLACES))
    orders, photos = _orders(job, side, each), _photos(job, side)
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        dino = downloads.download(DINO, name).parent
    subject, total = each * len(PLACES), sum(order.count for order in orders)
    listener(
        events.Notice(
            f"Scoring draws {total * len(weights)} pictures, which takes {errands.duration(total * len(weights))}."
        )
    )
    looks = {}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "looks.npz")
        for done, (step, path) in enumerate(weights.items()):
            listener(events.Progress("scoring", done, len(weights)))
            arguments = (orders, [] if step else photos, dino, file)
            errands.generate(
                "nbtrain.worker.inference.embedding:describe_step", side, path, arguments, without_progress(listener)
            )
            with np.load(file) as arrays:
                looks[step] = Looks(arrays["embeddings"], arrays["thumbnails"] / np.float32(255))
    listener(events.Progress("scoring", len(weights), len(weights)))
    scores = rate(
        looks[0][total:], {step: Drawn(one[:subject], one[subject:total], len(PLACES)) for step, one in looks.items()}
    )
    write_json(errands.run / FILE, scores.to_json())
    return scores


def _orders(job: Job, side: int, each: int) -> list[SampleOrder]:
    concept = job.all_concepts[0]
    if not concept.prompt:
        raise UserError("Scoring rates a subject, and this job has no prompt that names one. Use run.compare().")
    wishes = [(f"{concept.prompt} {place}", each) for place in PLACES]
    wishes += [(concept.class_prompt, each * len(PLACES) // 2)] if concept.class_prompt else []
    plain: dict[str, Any] = {
        "step": 0,
        "strength": 1,
        "negative_prompt": None,
        "steps": job.sample_steps,
        "guidance": job.guidance,
    }
    return [
        SampleOrder(prompt=prompt, count=count, seed=1000 * index, width=side, height=side, **plain)
        for index, (prompt, count) in enumerate(wishes, 1)
    ]


def _photos(job: Job, side: int) -> list[Image.Image]:
    report = check_photos(job.replace(class_images=None, generate_class_images=True), side, None)
    own = [photo for photo in report.photos if photo.source == job.all_concepts[0].images]
    return [report.crop(photo) for photo in own[:: -(-len(own) // _MOST_PHOTOS)]]
