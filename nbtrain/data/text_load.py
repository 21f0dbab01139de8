"""Count the texts that a job's captions need encoded, and their length, for the plan's memory and disk figures."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nbtrain.core.files import GIB
from nbtrain.data.tokens import token_limit, tokenizer_of
from nbtrain.models.base import Base
from nbtrain.settings.job import Job

MAX_VARIANTS = 32
CACHE_FOR_VARIANTS = 2 * GIB
"""The bytes of cache, in half precision, that the shuffled variants of captions may take."""
CACHE_FOR_A_ROUND = 8 * GIB
"""Captions that take more bytes than this in half precision are encoded in rounds of this size."""
_CLIP_CHUNK_TOKENS = 75
_TEMPLATE_TOKENS = 8  # that a language model reads around a caption


@dataclass(frozen=True)
class TextLoad:
    """How much text a job encodes."""

    count: int = 0
    """The number of encoded texts in the cache."""
    chunks: int = 1
    """The number of chunks that the longest text is encoded in."""

    def round_size(self, base: Base) -> int | None:
        """Return how many texts are encoded in one round, or None if all fit in the cache at once."""
        size = CACHE_FOR_A_ROUND // max(1, 2 * self.chunks * base.spec.text_numbers(base.configs))
        return size if self.count > size else None

    def chunks_in_a_pass(self, base: Base) -> int:
        """Return the length, in chunks, that the texts of one batch may reach."""
        if base.spec.text_piece:  # shorter texts are padded to the longest
            return self.chunks
        return math.lcm(*range(1, self.chunks + 1))  # texts are repeated to a common length


def variants_each(job: Job, base: Base, photos: int) -> int:
    """Return how many shuffled variants each photo's captions get. It is the same on any machine, for any steps."""
    if not job.varies_tags:
        return 0
    that_fit = _variants_in_cache(job, base) // max(1, photos)
    return max(1, min(MAX_VARIANTS, that_fit))


def text_load(job: Job, base: Base, captions: Sequence[Sequence[str]] | None) -> TextLoad:
    """Return the load for these `captions`, given by photo. If they are unknown, variants fill their cache."""
    if captions is None:
        if job.varies_tags and not job.trains_through_text:
            return TextLoad(_variants_in_cache(job, base))
        return TextLoad()

    distinct = {tuple(of_photo) for of_photo in captions}
    chunks = _chunks_of_longest(job, base, {text for of_photo in distinct for text in of_photo})
    if job.trains_through_text:  # texts are then encoded in every step, and none is cached
        return TextLoad(0, chunks)
    variants = variants_each(job, base, len(captions))
    encoded: Collection[Sequence[str]] = distinct
    if base.encoder_sees_sources:  # each pair's captions are encoded with its own sources
        encoded = list(captions) * (1 + job.flip)
    count = 0
    for of_photo in encoded:
        count += len(of_photo)
        if variants:
            count += max(variants, len(of_photo))
    return TextLoad(count, chunks)


def _chunks_of_longest(job: Job, base: Base, texts: set[str]) -> int:
    if base.spec.text_piece:
        chunk_tokens = base.spec.text_piece
        template_tokens = _TEMPLATE_TOKENS
        if base.encoder_sees_sources:
            template_tokens += _TEMPLATE_TOKENS * (1 + base.references)
    elif base.spec.reads_in_chunks:
        chunk_tokens = _CLIP_CHUNK_TOKENS
        template_tokens = 0
    else:
        return 1
    # A token is at least one byte, so short texts do without the tokenizer, which is slow to load.
    long_texts = [text for text in texts if len(text.encode()) + template_tokens > chunk_tokens]
    tokens = 1
    if long_texts:
        tokenize = tokenizer_of(base)
        longest = max(len(tokenize(text)) for text in long_texts)
        tokens = min(longest, token_limit(base, job))
    return max(1, math.ceil((tokens + template_tokens) / chunk_tokens))


def _variants_in_cache(job: Job, base: Base) -> int:
    """Return how many texts of the greatest length fit in `CACHE_FOR_VARIANTS`."""
    if base.spec.text_piece:
        chunks = math.ceil(token_limit(base, job) / base.spec.text_piece)
    elif base.spec.reads_in_chunks:
        chunks = job.caption_tokens // _CLIP_CHUNK_TOKENS
    else:
        chunks = 1
    bytes_each = 2 * chunks * base.spec.text_numbers(base.configs)
    return CACHE_FOR_VARIANTS // max(1, bytes_each)
