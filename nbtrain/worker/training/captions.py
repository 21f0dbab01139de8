"""The texts that a photo's draws take turns among: its captions, with their tags shuffled and thinned."""

from __future__ import annotations

import random

from nbtrain.data.captions import caption_marks
from nbtrain.data.captions.triggers import has_word
from nbtrain.data.photos import Photo
from nbtrain.settings.job import Job
from nbtrain.worker.seeds import seed_for


class Variants:
    """`each` bounds a photo's shuffled texts, so that they can be encoded up front. None is for a trained encoder."""

    def __init__(self, job: Job, each: int | None) -> None:
        self.job, self.each = job, each

    def of_draw(self, photo: Photo, index: int, is_class_image: bool = False) -> str:
        varies = self.job.varies_tags and not is_class_image
        if not (varies or photo.other_captions):
            return photo.caption
        number = seed_for(self.job.seed, "caption", index, is_class_image)
        if not varies:
            return photo.captions[number % len(photo.captions)]
        return self._variant(photo, number if self.each is None else number % self._count(photo))

    def all_of(self, photo: Photo) -> list[str]:
        """With the captions as they are written, which validation uses."""
        count = self._count(photo) if self.job.varies_tags else 0
        return [*photo.captions, *(self._variant(photo, number) for number in range(count))]

    def _count(self, photo: Photo) -> int:
        """Each caption gets as many."""
        return max(1, (self.each or 0) // len(photo.captions)) * len(photo.captions)

    def _variant(self, photo: Photo, number: int) -> str:
        job = self.job
        captions = photo.marked_captions or photo.captions
        caption = captions[number % len(captions)]
        # Of Python's generator, only random() is promised to stay the same between versions.
        chance = random.Random(seed_for(job.seed, "variant", caption, number))
        first, tags, last = caption_marks.split_at_marks(caption)
        rest = tags
        if caption_marks.KEEP not in caption:  # the mark takes the place of keep_tags, as in kohya
            first, rest = tags[: job.keep_tags], tags[job.keep_tags :]
        rest = [
            tag
            for tag in rest
            if chance.random() >= job.tag_dropout or (photo.trigger and has_word(tag, photo.trigger))
        ]
        if job.shuffle_tags:
            rest.sort(key=lambda _: chance.random())
        return caption_marks.joined([*first, *rest, *last] or tags[:1])
