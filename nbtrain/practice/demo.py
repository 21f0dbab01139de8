"""Make the demo's job, which teaches the practice model one toy from six photos."""

from __future__ import annotations

import os
import random
from pathlib import Path
from typing import Any

from nbtrain.core import pictures
from nbtrain.core.text import clean_location
from nbtrain.practice import world
from nbtrain.settings.job import Job

PHOTO_SCENES = ("grass", "beach", "room", "forest", "desert", "night")
CAPTIONED_SCENES = ("beach", "room", "night")
NEW_SCENES = ("snow", "moon")


def practice_job(folder: str | os.PathLike[str] = "nbtrain-demo", subject: int = 0, recipe: str = "classic") -> Job:
    """Draw photos of a toy that the practice model has never seen into `folder`, and return a job that teaches it."""
    home = Path(clean_location(folder)).absolute()
    toy = world.SUBJECTS[subject]
    for index, scene in enumerate(PHOTO_SCENES):
        file = home / "photos" / f"{scene}.png"
        if not file.exists():
            pictures.save_png(world.draw(toy, scene, random.Random(index)), file)
    settings = practice_settings(subject, recipe)
    return Job(
        model="practice",
        images=home / "photos",
        # Captions that name the place teach that it is no part of the subject.
        captions={f"{scene}.png": f"{settings['prompt']} {world.SCENES[scene].phrase}" for scene in CAPTIONED_SCENES},
        output=home / "run",
        **settings,
    )


def practice_settings(subject: int = 0, recipe: str = "classic") -> dict[str, Any]:
    """Return the prompts and training settings of `practice_job`, without its model, photos and output."""
    shape = world.SUBJECTS[subject].shape
    settings: dict[str, Any] = {
        "prompt": f"a photo of sks {shape}",
        "class_prompt": f"a photo of {shape}",
        "train_text_encoder": True,
    }
    if recipe == "classic":
        return settings | {"batch_size": 2, "learning_rate": 5e-3, "lr_schedule": "linear"}
    return settings | {"recipe": recipe}
