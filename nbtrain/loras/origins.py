"""Read what a LoRA's metadata says about its training. Any of it may be missing or wrong."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress

from nbtrain.core.text import tidy
from nbtrain.models.base import Base

_LABELS = {
    "modelspec.title": "Title",
    "modelspec.trigger_phrase": "Trigger",
    "ss_sd_model_name": "Trained on",
    "ss_steps": "Steps",
    "ss_resolution": "Resolution",
    "ss_clip_skip": "CLIP skip",
    "modelspec.merged_from": "Merged from",
}


def in_words(metadata: dict[str, str]) -> list[str]:
    """Return lines such as "Steps: 800" for the facts that the metadata states."""
    facts = {label: metadata.get(key, "") for key, label in _LABELS.items()}
    facts["Most common tags"] = ", ".join(_common_tags(metadata))
    # kohya writes "None" for a setting that was not given.
    return [f"{label}: {tidy(text[:300])}" for label, text in facts.items() if text not in ("", "None")]


def text_settings(metadata: dict[str, str], base: Base) -> dict[str, int]:
    """Return the job settings that encode prompts as the LoRA's captions were encoded: its CLIP skip, if any."""
    encoders = base.spec.text_encoders
    # kohya also records a CLIP skip for SDXL, which has two encoders, but does not apply it there.
    if not base.spec.reads_in_chunks or len(encoders) > 1:
        return {}
    layers = min(12, base.configs[encoders[0]].get("num_hidden_layers", 12))
    for skip in range(2, layers + 1):
        if metadata.get("ss_clip_skip") == str(skip):
            return {"clip_skip": skip}
    return {}


def shared(metadata: list[dict[str, str]]) -> dict[str, str]:
    """Return the metadata entries that several LoRAs all agree on."""
    return {key: text for key, text in metadata[0].items() if all(one.get(key) == text for one in metadata)}


def _common_tags(metadata: dict[str, str]) -> list[str]:
    counts = Counter[str]()
    with suppress(ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        for of_folder in json.loads(metadata.get("ss_tag_frequency", "{}")).values():
            counts.update({tag.strip(): int(count) for tag, count in of_folder.items()})
    return [tag for tag, _ in counts.most_common(10)]
