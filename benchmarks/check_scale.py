"""Measure the time and RAM of `nbtrain check` on 300 and 3,000 pictures with masks, tags and a caption table."""

from __future__ import annotations

import json
import random
import sys
import tempfile
from pathlib import Path

from full_size import measure
from PIL import Image

import nbtrain
from nbtrain.practice import world


def write_set(folder: Path, count: int) -> None:
    """Write `count` pictures with masks. Half have tags in a text file, and half have captions in a table."""
    mask = Image.new("L", (256, 256))
    table = {}
    mask.paste(255, (60, 90, 200, 240))
    for name in ("img/3_sks toy", "masks"):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        rng = random.Random(index)
        photo = folder / "img/3_sks toy" / f"{index}.jpg"
        toy = world.random_toy(rng)
        scene = rng.choice(list(world.SCENES))
        world.draw(toy, scene, rng).resize((256, 256)).save(photo)
        mask.save(folder / "masks" / f"{index}.png")
        photo.with_suffix(".jpg.supplemental-metadata.json").write_text(json.dumps({"title": photo.name}))
        if index % 2:
            photo.with_suffix(".txt").write_text(f"{toy.colour}\n{toy.shape}\n{scene}\nnumber {index}")
        else:
            table[f"D:/set/{photo.name}"] = {"caption": world.caption(toy, scene, rng), "tags": f"number {index}"}
    (folder / "meta_cap.json").write_text(json.dumps(table))


def main() -> None:
    """Check both sets, and print the seconds and the peak RAM for each."""
    for count in (300, 3000):
        with tempfile.TemporaryDirectory() as scratch:
            write_set(Path(scratch, "set"), count)
            job = nbtrain.Job(model="practice", images=f"{scratch}/set", output=f"{scratch}/run", shuffle_tags=True)
            job.save(f"{scratch}/job.toml")
            seconds, peak = measure([sys.executable, "-m", "nbtrain", "check", f"{scratch}/job.toml"])
        print(f"{count} pictures: {seconds:.1f} s; peak RAM {peak * 1024:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
