"""Parse and open a stack: several LoRAs that are applied together, each at its own strength."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location, short_names
from nbtrain.loras.embeddings import Embedding, is_embedding, own_embedding, read_embedding
from nbtrain.loras.fitting import FittedLora, open_lora
from nbtrain.loras.shapes import weight_count
from nbtrain.models.base import Base, LoraShape

Stack = tuple[tuple[Path, float], ...]


def as_stack(loras: Any) -> Stack:
    """Return the absolute path and the strength of each LoRA that the user gave.

    `loras` is one LoRA, a list of LoRAs or of (LoRA, strength), or a dict of strengths by LoRA. A LoRA is a path, or
    an object that has one as its `weights`.
    """
    if loras is None:
        return ()
    items: Iterable[Any]
    if isinstance(loras, Mapping):
        items = loras.items()
    elif isinstance(loras, str) or not isinstance(loras, Iterable) or _has_strength(loras):
        items = [loras]
    else:
        items = loras

    stack = []
    for item in items:
        if _has_strength(item):
            lora, strength = item
        else:
            lora = item
            strength = 1.0
        path = getattr(lora, "weights", lora)
        if not isinstance(path, str | os.PathLike) or not math.isfinite(strength):
            raise UserError(
                'Give each LoRA as a file, a Lora or a Run, alone or with a strength: [("a.safetensors", 0.8)].',
                code="invalid_loras",
            )
        refuse_tokens({"A LoRA's path": path})
        stack.append((Path(clean_location(path)).absolute(), float(strength)))
    return tuple(stack)


def named(stack: Stack) -> str:
    """Return a stack as text, such as "a.safetensors at 1, b.safetensors at 0.5"."""
    names = short_names([path for path, _ in stack])
    return ", ".join(f"{name} at {strength:g}" for name, (_, strength) in zip(names, stack, strict=True))


def open_stack(stack: Stack, base: Base) -> list[tuple[FittedLora, float]]:
    """Open each LoRA of a stack for a model. Raise `UserError` for a DoRA that is not alone at strength 1.

    Embeddings are checked too, and left out.
    """
    open_embeddings(stack, base)
    opened = [(open_lora(path, base), strength) for path, strength in stack if not is_embedding(path)]
    for lora, strength in opened:
        if lora.is_dora and (len(opened) > 1 or strength != 1):
            raise UserError(
                f"{lora.stored.path.name} is a DoRA, whose effect neither scales nor adds to another's. Use it alone,"
                " at strength 1.",
                code="dora_cannot_combine",
            )
    return opened


def open_embeddings(stack: Stack, base: Base) -> list[tuple[Embedding, float]]:
    """Read the embeddings of a stack, and those that were trained together with its LoRAs."""
    embeddings = []
    for path, strength in stack:
        if is_embedding(path):
            embeddings.append((read_embedding(path, base), strength))
        elif own := own_embedding(path):
            embeddings.append((read_embedding(own, base), 1.0))  # the strength is the LoRA's
    return embeddings


def shapes_of(opened: list[tuple[FittedLora, float]]) -> dict[str, LoraShape]:
    """Return the adapters' shapes of the one LoRA that a stack adds up to."""
    shapes: dict[str, LoraShape] = {}
    for lora, _ in opened:
        for name, shape in lora.shapes.items():
            rank = shape.rank
            if shape.kind != "lora":  # as a LoRA of as many weights, which is all that a plan needs
                rows, *inputs = lora.layers[name]
                rank = math.ceil(weight_count(shape, lora.layers[name]) / (rows + math.prod(inputs)))
            if name in shapes:
                rank += shapes[name].rank
            shapes[name] = LoraShape(rank, shape.alpha, shape.dora)
    return shapes


def _has_strength(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Real)
