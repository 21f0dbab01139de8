"""Encode long captions with CLIP as image UIs do: in chunks of 75 tokens, each with its own start and end token."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbtrain.worker.families.values import Tensors

ORDER = "order"
"""The key, among a batch's tokens, of the chunk indices that make up each row's hidden states."""


def tokenize(tokenizers: Mapping[str, Any], caption: str, length: int, most_chunks: int) -> Tensors:
    """Return one row of tokens for each encoder, with as many chunks as the caption needs."""
    room = length - 2
    options = {"add_special_tokens": False, "truncation": True, "max_length": room * most_chunks}
    ids = {part: tokenizer(caption, **options).input_ids for part, tokenizer in tokenizers.items()}
    longest = max(1, *map(len, ids.values()))

    rows = {}
    for part, tokenizer in tokenizers.items():
        row = []
        for start in range(0, longest, room):
            chunk = ids[part][start : start + room]
            padding = [tokenizer.pad_token_id] * (room - len(chunk))
            row += [tokenizer.bos_token_id, *chunk, tokenizer.eos_token_id, *padding]
        rows[part] = torch.tensor([row])
    return rows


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
