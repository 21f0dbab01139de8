"""The demo: teach the practice model one toy, and show before and after."""

from __future__ import annotations

import os
import random
from pathlib import Path

from nbtrain import api, pictures
from nbtrain.job import Job
from nbtrain.launch.events import Listener
from nbtrain.practice import world
from nbtrain.results.run import Run
from nbtrain.text import clean_location

PHOTO_SCENES = ("grass", "beach", "room", "forest", "desert", "night")
CAPTIONED_SCENES = ("beach", "room", "night")
NEW_SCENES = ("snow", "moon")


def practice_job(folder: str | os.PathLike[str] = "nbtrain-demo", subject: int = 0) -> Job:
    """Draw photos of a toy that the practice model has never seen into `folder`, and return a job that teaches it."""
    home, toy = Path(clean_location(folder)).absolute(), world.SUBJECTS[subject]
    for index, scene in enumerate(PHOTO_SCENES):
        file = home / "photos" / f"{scene}.png"
        if not file.exists():
            pictures.save_png(world.draw(toy, scene, random.Random(index)), file)
    prompt = f"a photo of sks {toy.shape}"
    return Job(
        model="practice",
        images=home / "photos",
        prompt=prompt,
        class_prompt=f"a photo of {toy.shape}",
        # Captions that name the place teach that it is no part of the subject.
        captions={f"{scene}.png": f"{prompt} {world.SCENES[scene][0]}" for scene in CAPTIONED_SCENES},
        output=home / "run",
        train_text_encoder=True,
        batch_size=2,
        learning_rate=5e-3,
        lr_schedule="linear",
    )


def demo(output: str | os.PathLike[str] = "nbtrain-demo", on_event: Listener | None = None) -> tuple[Run, Path]:
    """Train on the practice subject, and return the run and a sheet that shows what it learned."""
    job = practice_job(output).replace(preview_every=0)
    run = api.train(job, on_event)
    if not run.finished:
        raise KeyboardInterrupt
    assert job.prompt and job.class_prompt
    report, count = api.check(job), len(PHOTO_SCENES)
    places = [world.SCENES[scene][0] for scene in NEW_SCENES]
    rows = [
        ("The photos", [report.crop(photo) for photo in report.photos]),
        (f'Before: "{job.prompt}"', run.sample(job.prompt, count, base=True, on_event=on_event)),
        (f'After: "{job.prompt}"', run.sample(job.prompt, count, on_event=on_event)),
        (
            f'After, in places that no photo shows: "... {places[0]}", "... {places[1]}"',
            [
                image
                for index, place in enumerate(places)
                for image in run.sample(f"{job.prompt} {place}", count // 2, index * count, on_event=on_event)
            ],
        ),
        (
            f'After, other balls are still themselves: "{job.class_prompt}"',
            run.sample(job.class_prompt, count, on_event=on_event),
        ),
    ]
    return run, pictures.save_new(pictures.labelled_rows(rows), run.path.parent / "sheet.png")
