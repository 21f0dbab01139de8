"""Kernel time for what a person does in the form's grid, with 5,000 captioned pictures and a trained attempt."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from nbtrain_widgets import JobForm
from PIL import Image

import nbtrain

COUNT = 5000
REPEATS = 9


def timed(name: str, action: Callable[[int], object]) -> None:
    seconds = []
    for index in range(REPEATS):
        began = time.perf_counter()
        action(index)
        seconds.append(time.perf_counter() - began)
    print(f"  {name}: median {statistics.median(seconds):.3f} s, longest {max(seconds):.3f} s")


def measure(form: JobForm, title: str) -> None:
    print(title)
    timed("edit", lambda index: form.grid.act("edit", file=f"{index:04}.jpg", caption=f"sks ball, {time.time()}"))
    timed("page turn", lambda index: form.grid.act("show", number=2 + index * 9))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NBTRAIN_CACHE"] = f"{scratch}/cache"
        (photos := Path(scratch, "project/photos")).mkdir(parents=True)
        for index in range(COUNT):
            pixels = np.random.default_rng(index).integers(0, 255, (8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((512, 512)).save(photos / f"{index:04}.jpg")
            (photos / f"{index:04}.txt").write_text(f"a photo of sks ball, number {index}, on a table by the window")
        began = time.perf_counter()
        form = JobForm(photos.parent, model="practice", steps=1, preview_every=0)
        print(f"Opening: {time.perf_counter() - began:.1f} s")
        form.job  # noqa: B018
        print(f"All photos read: {time.perf_counter() - began:.1f} s")
        nbtrain.train(form.ready_job(), lambda event: None)
        form.ready_job()
        measure(form, "With their own captions")
        form.grid.act("replace", old="table", new="desk")
        measure(form, "With every caption edited")
        began = time.perf_counter()
        JobForm(photos.parent)
        print(f"Opening again, with an attempt and every caption edited: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
