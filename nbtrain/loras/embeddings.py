"""Read a textual inversion's file: the vectors that stand for one word, for each text encoder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbtrain.core.errors import UserError
from nbtrain.loras.stored import StoredAdapter
from nbtrain.models.base import Base
from nbtrain.models.header import Header, read_header

SDXL_KEYS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
WORD_KEY = "modelspec.trigger_phrase"
NEEDS_EMBEDDING_KEY = "nbtrain_needs_embedding"
"""In the metadata of a LoRA that was trained together with an embedding."""
_MOST_VECTORS = 75


@dataclass(frozen=True)
class Embedding:
    """The vectors of one embedding, by text encoder, and the words that call it up."""

    words: tuple[str, ...]
    vectors: dict[str, np.ndarray]


def embedding_beside(lora: Path) -> Path:
    """Return the path of the embedding that was trained together with a LoRA, whether or not there is one."""
    return lora.with_suffix(".embedding.safetensors")


def own_embedding(lora: Path) -> Path | None:
    """Return the embedding that belongs to a LoRA, or None. Raise `UserError` if it needs one that is not there."""
    embedding = embedding_beside(lora)
    if is_embedding(embedding):
        return embedding
    if lora.is_file() and NEEDS_EMBEDDING_KEY in read_header(lora).metadata:
        raise UserError(
            f"{lora.name} was trained together with an embedding, and would draw something else without it. Put that"
            f" file beside it, as {embedding.name}.",
            code="embedding_missing",
        )
    return None


def is_embedding(path: Path) -> bool:
    """Return whether a file holds an embedding and nothing else."""
    return path.is_file() and _keys(read_header(path)) is not None


def read_embedding(path: Path, base: Base) -> Embedding:
    """Read an embedding. Its words are the file's name, and any that it states. Raise `UserError` unless it fits."""
    header = read_header(path)
    keys = _keys(header) or {}
    widths = {part: base.configs[part].get("hidden_size") for part in base.spec.text_encoders}
    found = {part: header.shapes[key][-1] for part, key in keys.items()}
    if not base.spec.reads_in_chunks or found != widths:
        raise UserError(
            f"{path} is not an embedding for this {base.family} model. Give the model that it was made for.",
            code="embedding_does_not_fit",
        )
    stored = StoredAdapter(path, header, path.stem, keys)
    vectors = {part: np.atleast_2d(stored.read(part)) for part in keys}
    words = [path.stem, header.metadata.get(WORD_KEY)]
    if len(keys) == 1 and keys["text_encoder"] != "emb_params":  # diffusers names the tensor after the word
        words.append(keys["text_encoder"])
    return Embedding(tuple(dict.fromkeys(filter(None, words))), vectors)


def _keys(header: Header) -> dict[str, str] | None:
    """Return the name of each text encoder's tensor, or None if the file is no embedding."""
    counts = set()
    for name, shape in header.shapes.items():
        is_float = header.dtypes[name] in ("F32", "F16", "BF16")
        if len(shape) not in (1, 2) or not is_float or name.endswith((".weight", ".alpha")):
            return None
        counts.add(shape[0] if len(shape) == 2 else 1)
    if len(counts) != 1 or not 0 < min(counts) <= _MOST_VECTORS:
        return None
    if header.shapes.keys() == set(SDXL_KEYS.values()):
        return SDXL_KEYS
    if len(header.shapes) == 1:
        return {"text_encoder": next(iter(header.shapes))}
    return None
