"""Helpers for the families whose text encoder is a Qwen language model."""

from __future__ import annotations

from typing import Any

from torch import nn

from nbtrain.core.errors import UserError
from nbtrain.worker.families.family import Family


def up_to_layer(family: Family, encoder: Any, last: int) -> Any:
    """Keep only the encoder's first `last` layers, and return it."""
    if len(encoder.layers) < last:
        base = family.base
        raise UserError(
            f"The text encoder in {base.folder} has {len(encoder.layers)} layers, and {base.spec.title} needs {last}."
            " Use the text encoder that the model was published with."
        )
    if len(encoder.layers) > last:
        encoder.layers = encoder.layers[:last]
        encoder.norm = nn.Identity()
    return encoder


def as_chats(family: Family, captions: list[str], thinking: bool) -> list[str]:
    """Return each caption as a user's message in the tokenizer's chat template."""
    tokenizer = family.tokenizers["text_encoder"]
    if not tokenizer.chat_template:
        raise UserError(f"The tokenizer in {family.base.folder} has no chat template. Download the model again.")
    chats = [[{"role": "user", "content": caption}] for caption in captions]
    return list(
        tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
    )
