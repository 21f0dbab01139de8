"""Where the practice model is, and how to know a copy of it."""

from pathlib import Path

PRACTICE_MARK = "_nbtrain_practice"
"""A key in its model_index.json, which diffusers ignores."""


def practice_model() -> Path:
    """The practice model's folder, in the ordinary diffusers layout."""
    return Path(__file__).parents[1] / "practice" / "model"


def has_practice_model() -> bool:
    """The nbtrain that a shared notebook carries may come without."""
    return (practice_model() / "model_index.json").is_file()
