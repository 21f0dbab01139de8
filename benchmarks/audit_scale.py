"""Measure the audit's time and RAM on many drawings, from a cold cache and from a warm one."""

from __future__ import annotations

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from full_size import measure

import nbtrain
from nbtrain.practice import world


def main() -> None:
    """Print the seconds and the peak RAM of both audits."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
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
        for cache in ("cold", "warm"):
            seconds, ram_gib = measure(command, os.environ | {"NBTRAIN_CACHE": str(home / "cache")})
            print(f"{options.count} pictures, {cache}: {seconds:.0f} s, {ram_gib:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
