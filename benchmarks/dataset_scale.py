"""Measure the time and RAM to check, encode and start training on a parquet data set of 800 and 8,000 pictures."""

from __future__ import annotations

import io
import os
import random
import sys
import tempfile
from collections.abc import Iterator

import datasets
from full_size import measure

import nbtrain
from nbtrain.practice import world


def rows(count: int) -> Iterator[dict[str, object]]:
    """Yield the rows of a captioned data set."""
    for index in range(count):
        rng = random.Random(index)
        buffer = io.BytesIO()
        toy = world.random_toy(rng)
        scene = rng.choice(list(world.SCENES))
        world.draw(toy, scene, rng).resize((256, 256)).save(buffer, "JPEG")
        yield {"image": buffer.getvalue(), "text": f"{world.caption(toy, scene, rng)}, number {index}"}


def main() -> None:
    """Run a short job on each size. The job on 8 pictures gives the fixed cost."""
    for count in (8, 800, 8000):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["NBTRAIN_CACHE"] = f"{scratch}/cache"
            datasets.Dataset.from_list(list(rows(count))).to_parquet(f"{scratch}/set.parquet", batch_size=100)
            nbtrain.Job(
                model="practice", images=f"{scratch}/set.parquet", output=f"{scratch}/run", steps=20, preview_every=0
            ).save(f"{scratch}/job.toml")
            seconds, peak = measure([sys.executable, "-m", "nbtrain", "train", f"{scratch}/job.toml"])
        if count == 8:
            fixed = seconds
        each = ""
        if count > 8:
            each = f", {1000 * (seconds - fixed) / (count - 8):.1f} ms for each further picture"
        print(f"{count} pictures: {seconds:.0f} s{each}; peak RAM {peak:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
