"""Choose the pictures by which a run's steps are scored and compared, and collect their DINOv2 embeddings."""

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
from nbtrain.kernel.sampling.references import references
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.models.helpers import fetch_dino
from nbtrain.scoring.likeness import Looks
from nbtrain.scoring.metrics import Drawn, rate
from nbtrain.scoring.scores import Scores
from nbtrain.settings.job import Job
from nbtrain.tasks import Embed, SampleOrder

PLACES = ("on the beach", "in the snow", "in the forest", "at night", "on the moon", "in the desert")


def score(sampler: RunSampler, weights: dict[int, Path | None], count: int, listener: events.Listener) -> Scores:
    """Score each step on the same prompts and seeds. `weights` is by step, and starts with 0, the base model."""
    concept = sampler.job.all_concepts[0]
    orders = orders_for(subject_prompt(sampler.job, concept), concept.class_prompt, sampler, count)
    photos = references(sampler.run, sampler.record).subject
    dino = fetch_dino()
    total = sum(order.count for order in orders) * len(weights)
    listener(events.Notice(f"Scoring draws {total} pictures, which takes {sampler.duration(total)}."))
    samples = {}
    for step, path in with_progress(weights.items(), Stage.SCORING, listener):
        if step == 0:  # the photos need to be embedded only once
            samples[step], photo_embeddings = embed(sampler, path, orders, photos, dino, listener)
        else:
            samples[step], _ = embed(sampler, path, orders, [], dino, listener)
    return rate(photo_embeddings, samples)


def embed(
    sampler: RunSampler,
    weights: Path | None,
    orders: list[SampleOrder],
    photos: list[Image.Image],
    dino: Path,
    listener: events.Listener,
) -> tuple[Drawn, Looks]:
    """Generate the pictures of `orders_for`, and return their embeddings and those of the photos."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "looks.npz")
        make_request = functools.partial(Embed, orders=orders, photos=photos, dino=dino, file=file)
        sampler.generate(make_request, orders, weights, without_progress(listener))
        with np.load(file) as arrays:
            looks = Looks(arrays["embeddings"], arrays["thumbnails"] / np.float32(255))
    # The file has the subject's pictures, then those of its class, then the photos.
    subject_end = sum(order.count for order in orders[: len(PLACES)])
    class_end = sum(order.count for order in orders)
    return Drawn(looks[:subject_end], looks[subject_end:class_end], len(PLACES)), looks[class_end:]


def orders_for(subject: str | None, class_prompt: str | None, sampler: RunSampler, count: int) -> list[SampleOrder]:
    """Return orders for the subject in each of `PLACES`, and then for its class, with the sampler's settings."""
    per_place = max(1, count // len(PLACES))
    if not subject:
        raise UserError(f"Scoring rates a subject, and this job has no prompt that names one. {Remedy.COMPARE_INSTEAD}")
    wanted = [(f"{subject} {place}", per_place) for place in PLACES]
    if class_prompt:
        wanted.append((class_prompt, per_place * len(PLACES) // 2))
    return [sampler.order(prompt, pictures, seed=1000 * number) for number, (prompt, pictures) in enumerate(wanted, 1)]


def prompts_to_compare(job: Job, prompts: str | Sequence[str] | None) -> list[str]:
    """Return `prompts` as a list. Without any, return the job's preview prompts, or its subject and class prompts."""
    if isinstance(prompts, str):
        return [prompts]
    own_prompts = []
    for concept in job.all_concepts:
        for text in (subject_prompt(job, concept), concept.class_prompt):
            if text and text not in own_prompts:
                own_prompts.append(text)
    chosen = list(prompts or job.preview_prompts or own_prompts)
    if not chosen:
        raise UserError(f"This job has captions but no prompt. {Remedy.GIVE_PROMPTS}")
    return chosen


def tile_side(resolution: int) -> int:
    """Return the side, in pixels, at which a comparison grid shows pictures of that resolution."""
    return 128 if resolution <= 128 else 256
