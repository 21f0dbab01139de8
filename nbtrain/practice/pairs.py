"""Make jobs with pairs for the practice model: upscaling a small picture, and turning day into night."""

from __future__ import annotations

import os
import random
from pathlib import Path
from typing import Any

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.text import clean_location
from nbtrain.practice import judge, world
from nbtrain.settings.job import Job

COUNT = 300
# These scenes use as many random numbers as the night does, so the toy is in the same spot before and after.
_DAY_SCENES = ("grass", "beach")


def practice_pairs(folder: str | os.PathLike[str] = "nbtrain-demo", task: str = "upscale") -> Job:
    """Draw toys into `folder`, and return a job that learns to "upscale" them 4 times, or to make it "night"."""
    settings: dict[str, Any]
    if task == "upscale":
        subfolders = {".": good_picture}
        settings = {"degrade": 4}
    elif task == "night":
        subfolders = {"before": by_day, "after": by_night}
        settings = {"sources": "auto", "prompt": "make it night"}
    else:
        raise UserError(f'task is {task!r}. Choose "upscale" or "night".')

    home = Path(clean_location(folder)).absolute()
    for number in range(COUNT):
        for subfolder, draw in subfolders.items():
            file = home / task / subfolder / f"{number:03}.png"
            if not file.exists():
                pictures.save_png(draw(number), file)
    return Job(model="practice", images=home / task, output=home / "run", **settings)


def toy(number: int) -> world.Toy:
    """Return the toy of the pair with this number."""
    return world.random_toy(random.Random(f"toy {number}"))


def good_picture(number: int) -> Image.Image:
    """Return the sharp picture of an upscaling pair."""
    return world.draw(toy(number), list(world.SCENES)[number % len(world.SCENES)], random.Random(number))


def by_day(number: int) -> Image.Image:
    """Return the source of a day-to-night pair."""
    return world.draw(toy(number), _DAY_SCENES[number % len(_DAY_SCENES)], random.Random(number))


def by_night(number: int) -> Image.Image:
    """Return the target of a day-to-night pair."""
    return world.draw(toy(number), "night", random.Random(number))


def is_night_around_its_toy(picture: Image.Image, number: int) -> bool:
    """Return whether a picture shows that pair's toy at night."""
    return judge.scene_of(picture) == "night" and judge.shows(picture, toy(number))
