"""What a LoRA's metadata says about where it came from. Any of it may be missing or wrong."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress

from nbtrain.core.text import tidy
from nbtrain.models.base import Base

_SHOWN = {
    "modelspec.title": "Title",
    "modelspec.trigger_phrase": "Trigger",
    "ss_sd_model_name": "Trained on",
    "ss_steps": "Steps",
    "ss_resolution": "Resolution",
    "ss_clip_skip": "CLIP skip",
    "modelspec.merged_from": "Merged from",
}


def in_words(metadata: dict[str, str]) -> list[str]:
    said = {label: metadata.get(key, "None") for key, label in _SHOWN.items()}
    said["Most common tags"] = ", ".join(_common_tags(metadata))
    return [f"{label}: {tidy(text[:300])}" for label, text in said.items() if text not in ("", "None")]


def text_settings(metadata: dict[str, str], base: Base) -> dict[str, int]:
    """The settings that read prompts as the LoRA's captions were read. kohya notes a skip that SDXL ignores."""
    skip, [encoder, *others] = metadata.get("ss_clip_skip", ""), base.spec.text_encoders
    layers = min(12, base.configs[encoder].get("num_hidden_layers", 12))
    is_heeded = base.spec.reads_in_chunks and not others and skip in map(str, range(2, layers + 1))
    return {"clip_skip": int(skip)} if is_heeded else {}


def shared(metadata: list[dict[str, str]]) -> dict[str, str]:
    """What holds for all of several LoRAs."""
    return {key: text for key, text in metadata[0].items() if all(one.get(key) == text for one in metadata)}


def _common_tags(metadata: dict[str, str]) -> list[str]:
    counts = Counter[str]()
    with suppress(ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        for of_folder in json.loads(metadata.get("ss_tag_frequency", "{}")).values():
            counts.update({tag.strip(): int(count) for tag, count in of_folder.items()})
    return [tag for tag, _ in counts.most_common(10)]
