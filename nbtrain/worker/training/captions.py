"""Choose the caption for each draw: one of the photo's captions, with its tags shuffled or dropped."""

from __future__ import annotations

import random

from nbtrain.data.captions import caption_marks
from nbtrain.data.captions.triggers import has_word
from nbtrain.data.photos import Photo
from nbtrain.settings.job import Job
from nbtrain.worker.seeds import seed_for


class CaptionVariants:
    """The variants of a job's captions.

    `each` limits how many variants a photo has, so that all can be encoded before training. It is None if the text
    encoder is trained, because then nothing is encoded in advance.
    """

    def __init__(self, job: Job, each: int | None) -> None:
        self.job = job
        self.each = each

    def of_draw(self, photo: Photo, index: int, is_class_image: bool = False) -> str:
        """Return the caption for the draw with this index."""
        varies = self.job.varies_tags and not is_class_image
        if not (varies or photo.other_captions):
            return photo.caption
        number = seed_for(self.job.seed, "caption", index, is_class_image)
        if not varies:
            return photo.captions[number % len(photo.captions)]
        if self.each is not None:
            number %= self._count(photo)
        return self._variant(photo, number)

    def all_of(self, photo: Photo) -> list[str]:
        """Return every text that a photo can get, and its captions as written, which validation uses."""
        texts = list(photo.captions)
        if self.job.varies_tags:
            texts += [self._variant(photo, number) for number in range(self._count(photo))]
        return texts

    def _count(self, photo: Photo) -> int:
        """Return a photo's number of variants, rounded so that each of its captions gets equally many."""
        return max(1, (self.each or 0) // len(photo.captions)) * len(photo.captions)

    def _variant(self, photo: Photo, number: int) -> str:
        job = self.job
        captions = photo.marked_captions or photo.captions
        caption = captions[number % len(captions)]
        # Of Python's generator, only random() is promised to stay the same between versions.
        rng = random.Random(seed_for(job.seed, "variant", caption, number))
        first, tags, last = caption_marks.split_at_marks(caption)
        rest = tags
        if caption_marks.KEEP not in caption:  # the mark takes the place of keep_tags, as in kohya
            first = tags[: job.keep_tags]
            rest = tags[job.keep_tags :]
        kept = []
        for tag in rest:
            is_dropped = rng.random() < job.tag_dropout
            if not is_dropped or (photo.trigger and has_word(tag, photo.trigger)):
                kept.append(tag)
        if job.shuffle_tags:
            kept.sort(key=lambda _: rng.random())
        chosen = [*first, *kept, *last]
        if not chosen:  # tag dropout never empties a caption
            chosen = tags[:1]
        return caption_marks.joined(chosen)
