"""Encode a large data set's captions in rounds, so that the cache holds only those of the next steps."""

from __future__ import annotations

from nbtrain.tasks import Train
from nbtrain.worker.cache import TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.sourced_text import EncoderInput
from nbtrain.worker.training.draws import Draws
from nbtrain.worker.training.loop import MAX_BAD_LOSSES
from nbtrain.worker.training.validation import spread_through


class TextRounds:
    """A cache of one run's own, which holds about `size` captions at a time."""

    def __init__(self, context: Context, request: Train, draws: Draws, size: int) -> None:
        self.context = context
        self.draws = draws
        self.size = size
        self.cache = TextCache(context, owner=request.record.id)
        self.texts: set[EncoderInput] = set()
        """The captions of the present round."""
        # The checks before and between the steps read these in every round.
        extremes = draws.extreme_draws(context.family.base.encoder_sees_sources)
        self._always = [context.encoder_input(draw.caption, draw.photo) for draw in extremes]
        for photos in (request.validation_photos, request.trained_photos, draws.pools[None]):
            self._always += [context.encoder_input(photo.caption, photo) for photo in spread_through(photos)]

    def encode_from(self, first: int, steps_left: int) -> int:
        """Encode the captions of the draws from number `first` on. Return the first number after the round."""
        texts = dict.fromkeys(self._always)

        def add(number: int) -> None:
            for draw in self.draws.step(number):
                texts[self.context.encoder_input(draw.caption, draw.photo, draw.flipped)] = None

        end = first
        while end == first or (len(texts) < self.size and end < first + steps_left):
            add(end)
            end += 1
        for number in range(end, end + MAX_BAD_LOSSES):  # a step with a bad loss takes the next one's draws
            add(number)

        self.texts = set(texts)
        self.cache.keep_only(texts)
        self.cache.fill(texts)
        self.context.release_memory()
        return end

    def discard(self) -> None:
        """Delete the last round's captions."""
        self.cache.keep_only([])
