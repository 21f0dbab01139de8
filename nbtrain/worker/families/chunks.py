"""Encode long captions with CLIP as image UIs do: in chunks of 75 tokens, each with its own start and end token."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbtrain.core.prompt_weights import Phrase, WeightedPrompt
from nbtrain.worker.families.values import Tensors

Words = Mapping[str, list[int]]
"""The ids of each word that has an embedding."""
ORDER = "order"
"""The key, among a batch's tokens, of the chunk indices that make up each row's hidden states."""
_MOST_CORRECTION = 2


def tokenize(tokenizers: Mapping[str, Any], caption: str, length: int, most_chunks: int, words: Words) -> Tensors:
    """Return one row of tokens for each encoder, with as many chunks as the caption needs."""
    plain = WeightedPrompt(((Phrase(caption, 1.0),),))
    tokens = tokenize_weighted(tokenizers, plain, length, most_chunks, words)
    return {part: tokens[part] for part in tokenizers}


def tokenize_weighted(
    tokenizers: Mapping[str, Any], prompt: WeightedPrompt, length: int, most_chunks: int, words: Words
) -> Tensors:
    """Return one row of tokens and one of their weights for each encoder. Each section may have `most_chunks`."""
    room = length - 2
    ids: dict[str, list[int]] = {part: [] for part in tokenizers}
    weights: dict[str, list[float]] = {part: [] for part in tokenizers}
    for phrases in prompt.sections:
        read = {part: _read(tokenizer, phrases, room * most_chunks, words) for part, tokenizer in tokenizers.items()}
        longest = max(1, *map(len, read.values()))
        for part, tokenizer in tokenizers.items():
            for start in range(0, longest, room):
                chunk = read[part][start : start + room]
                padding = room - len(chunk)
                ids[part] += [tokenizer.bos_token_id, *(token for token, _ in chunk), tokenizer.eos_token_id]
                ids[part] += [tokenizer.pad_token_id] * padding
                weights[part] += [1.0, *(weight for _, weight in chunk), 1.0]
                weights[part] += [1.0] * padding
    tokens = {part: torch.tensor([row]) for part, row in ids.items()}
    return tokens | {_weights_key(part): torch.tensor([row]) for part, row in weights.items()}


def emphasised(states: Tensor, tokens: Tensors, part: str) -> Tensor:
    """Apply any weights to an encoder's hidden states as A1111 does: multiply, and then restore each chunk's mean."""
    if _weights_key(part) not in tokens:
        return states
    weighted = states.float() * tokens[_weights_key(part)].view(*states.shape[:2], 1)
    correction = states.float().mean((1, 2), keepdim=True) / weighted.mean((1, 2), keepdim=True)
    # Where the mean is all but zero, restoring it would multiply the chunk by any number at all.
    is_sound = (correction > 1 / _MOST_CORRECTION) & (correction < _MOST_CORRECTION)
    return (weighted * torch.where(is_sound, correction, 1.0)).to(states.dtype)


def _read(tokenizer: Any, phrases: tuple[Phrase, ...], most: int, words: Words) -> list[tuple[int, float]]:
    """Return up to `most` tokens of the phrases, each with its weight."""
    tokens = []
    for phrase in phrases:
        for piece in _pieces(phrase.text, words):
            ids = piece
            if isinstance(piece, str):
                ids = tokenizer(piece, add_special_tokens=False, truncation=True, max_length=most).input_ids
            tokens += [(token, phrase.weight) for token in ids]
    return tokens[:most]


def _pieces(text: str, words: Words) -> list[Any]:
    """Cut a text at the words that have an embedding, and put their ids in their place."""
    if not words:
        return [text]
    longest_first = sorted(words, key=len, reverse=True)
    groups = "|".join(f"({re.escape(word)})" for word in longest_first)
    pieces: list[Any] = []
    start = 0
    for found in re.finditer(rf"(?<!\w)(?:{groups})(?!\w)", text, re.IGNORECASE):  # whole words, in any case
        assert found.lastindex
        pieces += [text[start : found.start()], words[longest_first[found.lastindex - 1]]]
        start = found.end()
    return [*pieces, text[start:]]


def _weights_key(part: str) -> str:
    return f"{part} weights"


def joined_tokens(rows: list[Tensors], length: int) -> Tensors:
    """Join captions' tokens into one batch. Shorter rows are repeated, and `ORDER` says which chunks count."""
    counts = [next(iter(row.values())).shape[1] // length for row in rows]
    most = max(counts)
    joined = {part: torch.cat([row[part].repeat(1, most)[:, : most * length] for row in rows]) for part in rows[0]}
    if min(counts) < most:
        common = math.lcm(*counts)
        joined[ORDER] = torch.tensor([[place % count for place in range(common)] for count in counts])
    return joined


def side_by_side(states: Tensor, tokens: Tensors) -> Tensor:
    """Regroup hidden states from one row for each chunk into one row for each caption."""
    caption_count = len(next(iter(tokens.values())))
    chunks = states.unflatten(0, (caption_count, -1))
    if ORDER in tokens:
        chunks = chunks.gather(1, tokens[ORDER][..., None, None].expand(-1, -1, *chunks.shape[2:]))
    return chunks.flatten(1, 2)
