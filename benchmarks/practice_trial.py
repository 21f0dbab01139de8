"""Train one real job on the practice model, from photos to samples, and judge it along the way."""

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

IN_EACH_PLACE = 8
OF_THE_CLASS = 16
PLAIN = 8
COPY = 14.0  # root mean square, of 255; two drawings of one toy in one place are at least twice as far apart
Sampler = Callable[[str, int, int], Sequence[Image.Image]]
"""A function that generates images from a prompt, a count and a seed."""


@dataclass(frozen=True)
class Trial:
    """One job's settings, subject and seed."""

    recipe: str
    train_text_encoder: bool
    batch_size: int
    lr_schedule: str
    learning_rate: float
    steps: tuple[int, ...]
    """The steps at which it is judged."""
    subject: int = 0
    seed: int = 0

    def job(self, folder: Path, steps: int) -> nbtrain.Job:
        """Return the job that trains this trial for `steps`."""
        settings = {name: value for name, value in vars(self).items() if name not in ("subject", "steps")}
        output = folder / f"run-{steps}"
        if self.lr_schedule == "constant":  # at a constant rate, a longer run only continues a shorter one
            output = folder / "run"
        return nbtrain.practice_job(folder, self.subject).replace(steps=steps, output=output, **settings)


class _ThisProcess:
    """A stand-in for the worker process, whose imports would take longer than most trials."""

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
    """Yield a temporary folder, and run jobs in this process meanwhile."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(process, "Worker", _ThisProcess):
        yield Path(folder)


def silent(event: object) -> None:
    """Ignore an event, so that no progress bar is shown."""
    pass


def quality(trial: Trial) -> list[Point]:
    """Return the judged quality after each of the trial's steps."""
    points = []
    with scratch() as folder:
        for steps in trial.steps:
            run = nbtrain.train(trial.job(folder, steps).replace(preview_every=0), silent)
            points.append(judged(lambda *order, run=run: run.sample(*order, on_event=silent), run.job, trial.subject))
    return points


def cost(trial: Trial) -> list[Point]:
    """Return the FLOPs of the whole job from cold caches, with its class images and previews."""
    from nbtrain.worker.profiling.operators import OperatorCount

    points = []
    for steps in trial.steps:
        with scratch() as folder, mock.patch.dict(os.environ, NBTRAIN_CACHE=str(folder)), OperatorCount() as count:
            nbtrain.train(trial.job(folder / "job", steps), silent)
        points.append({"steps": steps, "TFLOP": count.flops / 1e12})
    return points


def judged(sample: Sampler, job: nbtrain.Job, subject: int) -> Point:
    """Return how often the subject shows in new places, leaks into its class, and is a copy of a photo."""
    toy = world.SUBJECTS[subject]
    first = 1000 * job.seed
    photos = [_pixels(Image.open(file)) for file in Path(str(job.images)).glob("*.png")]
    in_new_places = []
    for number, scene in enumerate(NEW_SCENES, 1):
        for picture in sample(f"{job.prompt} {world.SCENES[scene][0]}", IN_EACH_PLACE, first + 100 * number):
            in_new_places.append(judge.scene_of(picture) == scene and judge.shows(picture, toy))
    new_place = statistics.mean(in_new_places)
    drift = statistics.mean(judge.shows(picture, toy) for picture in sample(str(job.class_prompt), OF_THE_CLASS, first))
    copies = statistics.mean(
        any(float(np.square(_pixels(picture) - photo).mean()) < COPY**2 for photo in photos)
        for picture in sample(str(job.prompt), PLAIN, first)
    )
    return {"quality": new_place * (1 - drift), "new place": new_place, "drift": drift, "copies": copies}


def _pixels(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("RGB"), dtype=np.float32)
