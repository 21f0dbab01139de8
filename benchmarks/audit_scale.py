"""Measure the audit's time and RAM on many drawings, from a cold cache and from a warm one."""

from __future__ import annotations

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
from full_size import measure

import nbtrain
from nbtrain.auditing.measures import Measures, cached_file
from nbtrain.data.sources import content_digest
from nbtrain.practice import world


def make_up_measures(photos: Path) -> None:
    """Cache measures by which no two photos are alike, which gives the search for pairs the most to do."""
    rng = np.random.default_rng(0)
    for file in photos.iterdir():
        vectors = [rng.normal(0, size**-0.5, size).astype(np.float32) for size in (384, 256, 384, 384, 9 * 384)]
        embedding, layout, subject, background, pose = vectors
        measures = Measures(embedding, layout, subject, background, pose, 0.4, 2.5, 240, 0, 1)
        measures.save(cached_file(content_digest(file.read_bytes()), 512))


def main() -> None:
    """Print the seconds and the peak RAM of both audits."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--made-up", action="store_true", help="fill the cache with random measures, to skip DINOv2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "photos").mkdir()
        for number in range(options.count):
            rng = random.Random(number)
            picture = world.draw(world.random_toy(rng), rng.choice(list(world.SCENES)), rng)
            picture.resize((512, 512)).save(home / f"photos/{number}.jpg", quality=92)
        job = nbtrain.Job(model="sd15", images=home / "photos", prompt="a photo of sks toy", output=home / "run")
        job.save(home / "job.toml")
        command = [sys.executable, "-m", "nbtrain", "audit", str(home / "job.toml")]
        os.environ["NBTRAIN_CACHE"] = str(home / "cache")
        caches = ["cold", "warm"]
        if options.made_up:
            make_up_measures(home / "photos")
            caches = ["warm"]
        for cache in caches:
            seconds, ram_gib = measure(command)
            print(f"{options.count} pictures, {cache}: {seconds:.0f} s, {ram_gib:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
