"""Where the practice model is, and how to know a copy of it."""

from pathlib import Path

PRACTICE_MARK = "_nbtrain_practice"
"""A key in its model_index.json, which diffusers ignores."""


def practice_model() -> Path:
    """Return the folder of the practice model, a tiny model that ships with nbtrain and trains on a CPU.

    The folder has the ordinary diffusers layout. In a job, `model = "practice"` names the same model.
    """
    return Path(__file__).parents[1] / "practice" / "model"


def has_practice_model() -> bool:
    """Return whether the practice model is installed. The copy of nbtrain in a shared notebook may lack it."""
    return (practice_model() / "model_index.json").is_file()
