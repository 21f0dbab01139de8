"""How many texts a job's captions come to, and how long they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nbtrain.core.files import GIB
from nbtrain.data.tokens import token_limit, tokenizer_of
from nbtrain.models.base import Base
from nbtrain.settings.job import Job

MOST_VARIANTS = 32
CACHE_FOR_VARIANTS = 2 * GIB
"""In half precision."""
_CHUNK = 75
_TEMPLATE_TOKENS = 8  # that a language model reads around a caption


@dataclass(frozen=True)
class TextLoad:
    count: int = 0
    """Texts in the cache."""
    chunks: int = 1
    """Of the longest."""

    def chunks_in_a_pass(self, base: Base) -> int:
        """Texts of different lengths are padded to the longest, or else repeated to a common one."""
        return self.chunks if base.spec.text_piece else math.lcm(*range(1, self.chunks + 1))


def variants_each(job: Job, base: Base, photos: int) -> int:
    """The shuffled forms that each photo's captions get. Neither the machine nor the number of steps has a say."""
    return max(1, min(MOST_VARIANTS, _most_variants(job, base) // max(1, photos))) if job.varies_tags else 0


def text_load(job: Job, base: Base, captions: Sequence[Sequence[str]] | None) -> TextLoad:
    """`captions` has each photo's. Without them, varying tags are taken to fill their part of the cache."""
    if captions is None:
        return TextLoad(_most_variants(job, base) * (job.varies_tags and not job.train_text_encoder))
    distinct, each = set(map(tuple, captions)), variants_each(job, base, len(captions))
    count = sum(len(own) + (max(each, len(own)) if each else 0) for own in distinct)
    return TextLoad(
        0 if job.train_text_encoder else count, _chunks(job, base, {text for own in distinct for text in own})
    )


def _chunks(job: Job, base: Base, texts: set[str]) -> int:
    piece, limit = base.spec.text_piece, token_limit(base, job)
    if not (piece or base.spec.reads_in_chunks):
        return 1
    size, template = (piece, _TEMPLATE_TOKENS) if piece else (_CHUNK, 0)
    long = [text for text in texts if len(text.encode()) + template > size]
    tokens = min(limit, max(map(len, map(tokenizer_of(base), long)))) if long else 1
    return max(1, math.ceil((tokens + template) / size))


def _most_variants(job: Job, base: Base) -> int:
    chunks = job.caption_tokens // _CHUNK if base.spec.reads_in_chunks else 1
    if base.spec.text_piece:
        chunks = math.ceil(token_limit(base, job) / base.spec.text_piece)
    return CACHE_FOR_VARIANTS // max(1, 2 * chunks * base.spec.text_numbers(base.configs))
