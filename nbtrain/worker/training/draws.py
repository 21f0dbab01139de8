"""Sample the training examples of each step.

A draw is one example: a photo with all the random choices made for it. It depends only on the seed and its own index,
so a resumed run needs no replay.
"""

from __future__ import annotations

import functools
import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TypeVar

from nbtrain.data.photos import Photo
from nbtrain.settings.job import Job
from nbtrain.worker.objectives.catalog import objective_of
from nbtrain.worker.seeds import seed_for
from nbtrain.worker.training.captions import CaptionVariants

Item = TypeVar("Item")
_GOLDEN = (math.sqrt(5) - 1) / 2  # the stride that leaves the smallest gaps, wherever a run stops


@dataclass(frozen=True)
class Draw:
    """One training example: a photo with its caption, its flip and the seed of its noise."""

    photo: Photo
    caption: str
    flipped: bool
    weight: float
    """Its share of the step's loss."""
    seed: int
    """The seed of its latent sample, its noise and its timestep."""
    is_class_image: bool = False
    level: float | None = None
    """Its noise level, from 0 to 1. If this is None, the level is sampled from `seed`."""
    drops_inputs: bool = False
    """Whether its objective's inputs, such as a source image, are left out."""


class Draws:
    """The data sampler. It goes through the photos in shuffled epochs, and adds class images for prior preservation."""

    def __init__(
        self,
        job: Job,
        photos: list[Photo],
        class_images: dict[str, list[Photo]],
        variants: CaptionVariants | None = None,
    ) -> None:
        self.job = job
        self.variants = variants or CaptionVariants(job, None)
        self.pools: dict[str | None, list[Photo]] = {None: [photo for photo in photos for _ in range(photo.repeats)]}
        """The subject's photos under None, and each class prompt's images under that prompt."""
        self.pools.update(class_images.items())
        self._epoch = functools.lru_cache(2 * len(self.pools))(self._shuffled)

    def step(self, number: int) -> list[Draw]:
        """Return the draws of a step, counted from 0.

        Each subject photo is followed by its class image, if it has one.
        """
        job = self.job
        draws = []
        count = job.batch_size * job.gradient_accumulation
        for index in range(number * count, (number + 1) * count):
            photo = self._pick(None, index)
            rng = random.Random(seed_for(job.seed, "chance", index))
            flipped = rng.random() < 0.5 and job.flip
            drops_caption = rng.random() < job.caption_dropout
            drops_inputs = rng.random() < objective_of(photo).input_dropout(job)
            caption = ""
            if not (drops_caption or drops_inputs):
                caption = self.variants.of_draw(photo, index)
            seed = seed_for(job.seed, "subject", index)
            level = self._level("subject", index)
            draws.append(Draw(photo, caption, flipped, 1 / count, seed, level=level, drops_inputs=drops_inputs))
            if photo.class_prompt and index % job.prior_every == 0:
                draws.append(self._class_draw(photo, index // job.prior_every, job.prior_weight / count))
        return draws

    def extreme_draws(self, keeps_captions: bool) -> tuple[Draw, Draw]:
        """Return a draw with the shortest caption, and one of the largest picture with the longest.

        With `keeps_captions`, a caption stays with its own picture, since the two are encoded together.
        """
        photos = [photo for pool in self.pools.values() for photo in pool]
        draws = [Draw(photo, text, flipped=False, weight=0.0, seed=0) for photo in photos for text in photo.captions]
        draws.sort(key=lambda draw: len(draw.caption))
        if keeps_captions:
            return draws[0], draws[-1]
        largest = max(photos, key=lambda photo: sum(math.prod(shape) for shape in photo.shapes))
        return draws[0], replace(draws[-1], photo=largest)

    def _class_draw(self, photo: Photo, index: int, weight: float) -> Draw:
        """Return a class image's draw.

        If the class has no images, the photo itself is used, with the frozen base's prediction as its target.
        """
        prompt = photo.class_prompt or ""
        seed = seed_for(self.job.seed, "class", index)
        image = replace(photo, caption=prompt, other_captions=())
        if self.pools[prompt]:
            image = self._pick(prompt, index)
        caption = self.variants.of_draw(image, index, True)
        level = self._level("class", index)
        return Draw(image, caption, False, weight, seed, is_class_image=True, level=level)

    def _level(self, kind: str, index: int) -> float | None:
        """Return a stratified noise level, or None if the job samples its levels independently."""
        if not self.job.stratified_timesteps:
            return None
        level = (random.Random(seed_for(self.job.seed, "level", kind)).random() + index * _GOLDEN) % 1
        return math.floor(level * 2**24) / 2**24  # so that fp32 cannot round it up to 1

    def _pick(self, pool: str | None, index: int) -> Photo:
        epoch, place = divmod(index, len(self.pools[pool]))
        return self._epoch(pool, epoch)[place]

    def _shuffled(self, pool: str | None, epoch: int) -> list[Photo]:
        """Return an epoch's order. Photos of one shape come a step's worth at a time, so that they can share a pass."""
        rng = random.Random(seed_for(self.job.seed, "order", pool, epoch))
        size = self.job.batch_size * self.job.gradient_accumulation
        # Of Python's generator, only random() is promised to stay the same between versions.
        by_shape = defaultdict(list)
        for photo in sorted(self.pools[pool], key=lambda _: rng.random()):
            by_shape[photo.bucket].append(photo)
        groups = []
        for photos in by_shape.values():
            groups += _in_groups(photos, size)
        # Incomplete groups go last, where they do not shift the others across the steps' borders.
        groups.sort(key=lambda group: (len(group) < size, rng.random()))
        return [photo for group in groups for photo in group]


def into_passes(draws: list[Draw], micro_batch: int) -> list[list[Draw]]:
    """Split a step's draws into forward passes of at most `micro_batch` draws with the same tensor shapes."""
    by_shape = defaultdict(list)
    for draw in draws:
        by_shape[draw.photo.shapes, objective_of(draw.photo)].append(draw)
    passes = []
    for alike in by_shape.values():
        passes += _in_groups(alike, micro_batch)
    return passes


def _in_groups(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
