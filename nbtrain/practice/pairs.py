"""Jobs with pairs for the practice model: sharpening a small picture, and turning day into night."""

from __future__ import annotations

import os
import random
from pathlib import Path

from PIL import Image

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.text import clean_location
from nbtrain.practice import judge, world
from nbtrain.settings.job import Job

COUNT = 300
_DAY_SCENES = ("grass", "beach")  # these draw as many numbers as the night does, so the toy stays in its place


def practice_pairs(folder: str | os.PathLike[str] = "nbtrain-demo", task: str = "upscale") -> Job:
    """Draw toys into `folder`, and return a job that learns to "upscale" them 4 times, or to make it "night"."""
    if task not in ("upscale", "night"):
        raise UserError(f'task is {task!r}. Choose "upscale" or "night".')
    home = Path(clean_location(folder)).absolute()
    for number in range(COUNT):
        sides = {".": good_picture} if task == "upscale" else {"before": by_day, "after": by_night}
        for side, draw in sides.items():
            if not (file := home / task / side / f"{number:03}.png").exists():
                pictures.save_png(draw(number), file)
    settings = {"degrade": 4} if task == "upscale" else {"sources": "auto", "prompt": "make it night"}
    return Job(model="practice", images=home / task, output=home / "run", **settings)


def toy(number: int) -> world.Toy:
    return world.random_toy(random.Random(f"toy {number}"))


def good_picture(number: int) -> Image.Image:
    return world.draw(toy(number), list(world.SCENES)[number % len(world.SCENES)], random.Random(number))


def by_day(number: int) -> Image.Image:
    return world.draw(toy(number), _DAY_SCENES[number % len(_DAY_SCENES)], random.Random(number))


def by_night(number: int) -> Image.Image:
    return world.draw(toy(number), "night", random.Random(number))


def is_night_around_its_toy(picture: Image.Image, number: int) -> bool:
    return judge.scene_of(picture) == "night" and judge.shows(picture, toy(number))
