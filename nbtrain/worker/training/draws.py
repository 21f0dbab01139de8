"""What each step trains on. Every draw follows from the seed and the sample's index, so nothing is ever replayed."""

from __future__ import annotations

import functools
import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace

from nbtrain.data.photos import Photo
from nbtrain.settings.job import Job
from nbtrain.worker.seeds import seed_for
from nbtrain.worker.training.captions import Variants

_GOLDEN = (math.sqrt(5) - 1) / 2  # the stride that leaves the smallest gaps, wherever a run stops


@dataclass(frozen=True)
class Draw:
    """One picture in one step."""

    photo: Photo
    caption: str
    flipped: bool
    weight: float
    """Its share of the step's loss."""
    seed: int
    """Of its latent sample, noise and timestep."""
    is_class_image: bool = False
    level: float | None = None
    """Its noise level, from 0 to 1, unless that is left to the seed."""
    has_blank_source: bool = False


class Draws:
    def __init__(
        self, job: Job, photos: list[Photo], class_images: dict[str, list[Photo]], variants: Variants | None = None
    ) -> None:
        self.job, self.variants = job, variants or Variants(job, None)
        self.pools: dict[str | None, list[Photo]] = {None: [photo for photo in photos for _ in range(photo.repeats)]}
        self.pools.update(class_images.items())
        self._epoch = functools.lru_cache(2 * len(self.pools))(self._shuffled)

    def step(self, number: int) -> list[Draw]:
        """The subject photos of the step with this number, counted from 0, each followed by any class image."""
        job, draws = self.job, []
        count = job.batch_size * job.gradient_accumulation
        for index in range(number * count, (number + 1) * count):
            photo, chance = self._pick(None, index), random.Random(seed_for(job.seed, "chance", index))
            flipped, dropped = chance.random() < 0.5 and job.flip, chance.random() < job.caption_dropout
            is_blank = photo.is_paired and chance.random() < job.source_dropout
            caption = "" if dropped or is_blank else self.variants.of_draw(photo, index)
            seed, level = seed_for(job.seed, "subject", index), self._level("subject", index)
            draws.append(Draw(photo, caption, flipped, 1 / count, seed, level=level, has_blank_source=is_blank))
            if photo.class_prompt and index % job.prior_every == 0:
                draws.append(self._class_draw(photo, index // job.prior_every, job.prior_weight / count))
        return draws

    def _class_draw(self, photo: Photo, index: int, weight: float) -> Draw:
        """A class without pictures has the photo itself, where the teacher shows what the base makes of it."""
        prompt, seed = photo.class_prompt or "", seed_for(self.job.seed, "class", index)
        image = self._pick(prompt, index) if self.pools[prompt] else replace(photo, caption=prompt, other_captions=())
        caption, level = self.variants.of_draw(image, index, True), self._level("class", index)
        return Draw(image, caption, False, weight, seed, is_class_image=True, level=level)

    def _level(self, kind: str, index: int) -> float | None:
        if not self.job.stratified_timesteps:
            return None
        level = (random.Random(seed_for(self.job.seed, "level", kind)).random() + index * _GOLDEN) % 1
        return math.floor(level * 2**24) / 2**24  # so that fp32 cannot round it up to 1

    def _pick(self, pool: str | None, index: int) -> Photo:
        epoch, place = divmod(index, len(self.pools[pool]))
        return self._epoch(pool, epoch)[place]

    def _shuffled(self, pool: str | None, epoch: int) -> list[Photo]:
        """A random order, in which pictures of one shape come a step's worth at a time and so share a pass."""
        chance = random.Random(seed_for(self.job.seed, "order", pool, epoch))
        size = self.job.batch_size * self.job.gradient_accumulation
        # Of Python's generator, only random() is promised to stay the same between versions.
        by_shape = defaultdict(list)
        for photo in sorted(self.pools[pool], key=lambda _: chance.random()):
            by_shape[photo.bucket].append(photo)
        runs = [photos[start : start + size] for photos in by_shape.values() for start in range(0, len(photos), size)]
        return [photo for run in sorted(runs, key=lambda run: (len(run) < size, chance.random())) for photo in run]


def into_passes(draws: list[Draw], micro_batch: int) -> list[list[Draw]]:
    by_shape = defaultdict(list)
    for draw in draws:
        by_shape[draw.photo.bucket, draw.photo.is_paired].append(draw)
    return [
        same[start : start + micro_batch] for same in by_shape.values() for start in range(0, len(same), micro_batch)
    ]
