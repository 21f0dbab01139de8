"""Measure learning from pairs on the practice model, with its defaults: 4x super-resolution, and day into night.

Each job is timed from cold caches, with its previews. The figures are from 100 pictures that no job has seen.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image
from practice_trial import silent

import nbtrain
from nbtrain.core import pictures
from nbtrain.practice import pairs
from nbtrain.scoring.closeness import psnr

NEW = range(pairs.COUNT, pairs.COUNT + 100)
SHOWN = 8
Rows = list[tuple[str, list[Image.Image]]]


def results(run: nbtrain.Run, sources: list[Image.Image]) -> list[Image.Image]:
    """Return the run's edit of each source."""
    return [
        run.sample(run.job.instruction, 1, seed, source=one, on_event=silent)[0] for seed, one in enumerate(sources)
    ]


def through_the_vae(picture: Image.Image, vae: object) -> Image.Image:
    """Encode and decode a picture, which gives the best result that any model with this VAE could."""
    from nbtrain.worker.encoding import to_pixels

    [pixels] = vae(to_pixels(picture)).sample.detach()
    return Image.fromarray(((pixels + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def upscaling(run: nbtrain.Run) -> Rows:
    """Print the PSNR of the run, of bicubic scaling and of the VAE, and return rows for the contact sheet."""
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(run.weights / "vae")
    truths = list(map(pairs.good_picture, NEW))
    small = [truth.resize((16, 16), Image.Resampling.BICUBIC) for truth in truths]
    found = {
        "Bicubic": [one.resize((64, 64), Image.Resampling.BICUBIC) for one in small],
        "4x super-resolution": results(run, small),
        "The VAE's ceiling": [through_the_vae(truth, vae) for truth in truths],
    }
    for name, side in found.items():
        print(f"{name}: {statistics.mean(map(psnr, side, truths)):.2f} dB")
    return [*list(found.items())[:2], ("Truth", truths)]


def night(run: nbtrain.Run) -> Rows:
    """Print how often the toy is shown at night, and return rows for the contact sheet."""
    days = list(map(pairs.by_day, NEW))
    found = {"Source": days, '"make it night"': results(run, days), "Truth": list(map(pairs.by_night, NEW))}
    for name, side in found.items():
        print(f"{name}: {statistics.mean(map(pairs.is_night_around_its_toy, side, NEW)):.0%} show the toy at night")
    return list(found.items())[:2]


def main() -> None:
    """Train and judge both tasks, and save a contact sheet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sheet", type=Path, default=Path("runs/pairs.png"))
    options = parser.parse_args()
    rows = Rows()
    for task, judge in (("upscale", upscaling), ("night", night)):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["NBTRAIN_CACHE"] = str(Path(scratch, "cache"))
            began = time.perf_counter()
            run = nbtrain.train(nbtrain.practice_pairs(scratch, task), silent)
            print(f"{task}: {run.step} steps in {time.perf_counter() - began:.0f} s", flush=True)
            rows += judge(run)
            nbtrain.release()
    pictures.save_png(pictures.labelled_rows([(name, side[:SHOWN]) for name, side in rows], 96), options.sheet)


if __name__ == "__main__":
    main()
