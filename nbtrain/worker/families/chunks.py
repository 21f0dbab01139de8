"""Long captions for CLIP, as the image UIs read them: 75 tokens at a time, each chunk with its own start and end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbtrain.worker.families.values import Tensors

ORDER = "order"
"""Among a batch's tokens: for each row, the chunks that make up its states."""


def tokenize(tokenizers: Mapping[str, Any], caption: str, length: int, most_chunks: int) -> Tensors:
    """One row for each encoder, of as many chunks as the caption needs."""
    room = length - 2
    options = {"add_special_tokens": False, "truncation": True, "max_length": room * most_chunks}
    ids = {part: tokenizer(caption, **options).input_ids for part, tokenizer in tokenizers.items()}
    starts = range(0, max(1, *map(len, ids.values())), room)

    def chunk(tokenizer: Any, inner: list[int]) -> list[int]:
        return [tokenizer.bos_token_id, *inner, tokenizer.eos_token_id, *[tokenizer.pad_token_id] * (room - len(inner))]

    return {
        part: torch.tensor([[one for start in starts for one in chunk(tokenizers[part], own[start : start + room])]])
        for part, own in ids.items()
    }


def joined_tokens(rows: list[Tensors], length: int) -> Tensors:
    """Shorter rows are filled up, and `ORDER` says which of their chunks count."""
    counts = [next(iter(row.values())).shape[1] // length for row in rows]
    most = max(counts)
    joined = {part: torch.cat([row[part].repeat(1, most)[:, : most * length] for row in rows]) for part in rows[0]}
    if min(counts) < most:
        joined[ORDER] = torch.tensor([[place % count for place in range(math.lcm(*counts))] for count in counts])
    return joined


def side_by_side(states: Tensor, tokens: Tensors) -> Tensor:
    """From one row for each chunk to one for each caption."""
    chunks = states.unflatten(0, (len(next(iter(tokens.values()))), -1))
    if ORDER in tokens:
        chunks = chunks.gather(1, tokens[ORDER][..., None, None].expand(-1, -1, *chunks.shape[2:]))
    return chunks.flatten(1, 2)
