"""Measure how well `run.best` chooses a step, on practice subjects that are trained for too long.

A step's true quality is the share of its pictures that show the subject in the scene that was asked for, over all eight
scenes, times the share of class pictures that do not show it. Scoring sees other seeds, and never the judge.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np

import nbtrain
from nbtrain.practice import judge, world


def quiet(event: nbtrain.events.Event) -> None:
    """Ignore an event, so that no progress bar is shown."""
    pass


def truth(run: nbtrain.Run, toy: world.Toy, step: int) -> tuple[float, float]:
    """Return the share of a step's pictures that show the subject, and the step's true quality."""
    prompt = run.job.prompt
    class_prompt = run.job.class_prompt
    assert prompt and class_prompt
    verdicts = []
    for index, (scene, (place, *_)) in enumerate(world.SCENES.items()):
        for picture in run.sample(f"{prompt} {place}", 2, 2 * index, step=step, on_event=quiet):
            verdicts.append((judge.shows(picture, toy), judge.scene_of(picture) == scene))
    drift = np.mean([judge.shows(picture, toy) for picture in run.sample(class_prompt, 8, step=step, on_event=quiet)])
    return float(np.mean([shown for shown, _ in verdicts])), float(np.mean(np.all(verdicts, axis=1)) * (1 - drift))


def main() -> None:
    """Print each subject's recommended step beside its last and its truly best one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, nargs="+", default=range(len(world.SUBJECTS)))
    parser.add_argument(
        "--photos", type=Path, nargs="*", default=[], help="folders of real photos, one subject in each"
    )
    options = parser.parse_args()
    if options.photos:
        real_photos(options.photos)
        return
    too_long = {"steps": 1200, "learning_rate": 5e-3, "lr_schedule": "constant", "checkpoint_every": 150, "seed": 2}
    for subject in options.subjects:
        with tempfile.TemporaryDirectory() as scratch:
            job = nbtrain.practice_job(scratch, subject).replace(
                captions={}, batch_size=1, num_class_images=32, preview_every=0
            )
            run = nbtrain.train(job.replace(**too_long), quiet)
            toy = world.SUBJECTS[subject]
            scores = run.score(on_event=quiet, thorough=True)
            best = int(scores.best or run.step)
            shown, quality = zip((0, 0), *(truth(run, toy, step) for step in run.steps), strict=True)
            by_step = dict(zip([0, *run.steps], quality, strict=True))
            agreement = [
                np.corrcoef(shown, [getattr(row, name) for row in scores.rows])[0, 1]
                for name in ("similarity", "likeness")
            ]
            print(
                f"{toy}: recommended step {best} {by_step[best]:.2f}, last {quality[-1]:.2f}, best {max(quality):.2f}"
            )
            print(
                f"  correlation with the subject showing: DINOv2 {agreement[0]:.2f}; as scored ({scores.measure})"
                f" {agreement[1]:.2f}"
            )
            print(
                "  quality",
                *(f"{value:.2f}" for value in quality),
                "\n  score  ",
                *(f"{row.score:.2f}" for row in scores.rows),
                flush=True,
            )


def real_photos(folders: list[Path]) -> None:
    """Print the DINOv2 cosine within and between subjects, to compare with published figures."""
    import torch

    from nbtrain.core import pictures
    from nbtrain.models.helpers import fetch_dino
    from nbtrain.scoring import likeness
    from nbtrain.worker.inference import embedding

    dino = fetch_dino()
    looks = {
        folder.name: embedding.embed(
            [pictures.load(file) for file in sorted(folder.iterdir())], dino, torch.device("cpu")
        )
        for folder in folders
    }
    for name, own in looks.items():
        others = [f"{other} {(own @ theirs.T).mean():.2f}" for other, theirs in looks.items() if other != name]
        print(f"{name}: {likeness.among(own):.2f} among its photos; to {', '.join(others)}")


if __name__ == "__main__":
    main()
