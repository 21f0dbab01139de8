"""One job on the practice model, judged along the way. It is the product's own, from photos to samples."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from unittest import mock

import numpy as np
from PIL import Image
from trials import Point

import nbtrain
from nbtrain.kernel import process
from nbtrain.practice import judge, world
from nbtrain.practice.demo import NEW_SCENES
from nbtrain.tasks import Channel

IN_EACH_PLACE, OF_THE_CLASS, PLAIN = 8, 16, 8
COPY = 14.0  # root mean square, of 255; two drawings of one toy in one place are at least twice as far apart
Drawer = Callable[[str, int, int], Sequence[Image.Image]]
"""From a prompt, a count and a seed."""


@dataclass(frozen=True)
class Trial:
    recipe: str
    train_text_encoder: bool
    batch_size: int
    lr_schedule: str
    learning_rate: float
    steps: tuple[int, ...]
    """Where it is judged."""
    subject: int = 0
    seed: int = 0

    def job(self, folder: Path, steps: int) -> nbtrain.Job:
        settings = {name: value for name, value in vars(self).items() if name not in ("subject", "steps")}
        # At a constant rate, a longer run only continues a shorter one.
        output = folder / ("run" if self.lr_schedule == "constant" else f"run-{steps}")
        return nbtrain.practice_job(folder, self.subject).replace(steps=steps, output=output, **settings)


class _ThisProcess:
    """In place of a worker, whose imports would take longer than most trials."""

    def __init__(self, *_: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(self, request: Any, listener: Any, *_: object) -> Any:
        from nbtrain.worker.server import execute

        return execute(request, Channel(listener, lambda: False))

    def is_alive(self) -> bool:
        return True

    def resident_bytes(self) -> int:
        return 0

    def close(self) -> None:
        pass


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(process, "Worker", _ThisProcess):
        yield Path(folder)


def silent(event: object) -> None:
    pass


def quality(trial: Trial) -> list[Point]:
    points = []
    with scratch() as folder:
        for steps in trial.steps:
            run = nbtrain.train(trial.job(folder, steps).replace(preview_every=0), silent)
            points.append(judged(lambda *order, run=run: run.sample(*order, on_event=silent), run.job, trial.subject))
    return points


def cost(trial: Trial) -> list[Point]:
    """Of the whole job from cold caches, with its class images and previews."""
    from nbtrain.worker.profiling.operators import OperatorCount

    points = []
    for steps in trial.steps:
        with scratch() as folder, mock.patch.dict(os.environ, NBTRAIN_CACHE=str(folder)), OperatorCount() as count:
            nbtrain.train(trial.job(folder / "job", steps), silent)
        points.append({"steps": steps, "TFLOP": count.flops / 1e12})
    return points


def judged(draw: Drawer, job: nbtrain.Job, subject: int) -> Point:
    toy, first = world.SUBJECTS[subject], 1000 * job.seed
    photos = [_pixels(Image.open(file)) for file in Path(str(job.images)).glob("*.png")]
    new_place = statistics.mean(
        judge.scene_of(picture) == scene and judge.shows(picture, toy)
        for number, scene in enumerate(NEW_SCENES, 1)
        for picture in draw(f"{job.prompt} {world.SCENES[scene][0]}", IN_EACH_PLACE, first + 100 * number)
    )
    drift = statistics.mean(judge.shows(picture, toy) for picture in draw(str(job.class_prompt), OF_THE_CLASS, first))
    copies = statistics.mean(
        any(float(np.square(_pixels(picture) - photo).mean()) < COPY**2 for photo in photos)
        for picture in draw(str(job.prompt), PLAIN, first)
    )
    return {"quality": new_place * (1 - drift), "new place": new_place, "drift": drift, "copies": copies}


def _pixels(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("RGB"), dtype=np.float32)
