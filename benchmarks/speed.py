"""Compare a LoRA step with prior preservation between trainers: seconds, peak memory, FLOPs and operator launches.

Models have their full size and random weights. The contenders take turns, and one probe measures them all. A peer's
command may hold {model} {photos} {class_images} {output} {steps} {resolution} {rank} and {precision}, which is no, fp16
or bf16. Both picture folders are named as kohya wants them, inside a parent of their own.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import shlex
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from full_size import measure, random_model
from PIL import ImageOps

import nbtrain
from nbtrain.core.files import GIB
from nbtrain.planning import hardware
from nbtrain.planning.search import usual_precision
from nbtrain.settings.job import ModelJob

PROMPT = "a photo of sks dog"
CLASS_PROMPT = "a photo of dog"
OURS: dict[str, dict[str, Any]] = {"same": {"prior_every": 1}, "default": {}, "fast": {"recipe": "fast"}}
"""nbtrain's contenders: with the same recipe as the peers, with its default one, and with the fast one."""


@dataclass
class Contender:
    """A trainer's command, and what has been measured of it."""

    name: str
    command: str
    settings: dict[str, Any] = field(default_factory=dict)
    period: int = 1
    """After this many steps their kinds repeat. Times and counts are means over it."""
    seconds: list[float] = field(default_factory=list)
    peak_gib: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)

    def take_turn(self, values: dict[str, Any], timed: int, scratch: Path) -> None:
        """Run the command once, and record the times of `timed` steps.

        The first step warms up. In the first turn, the next period's operators are counted, so it is not timed either.
        """
        period = self.period
        home = Path(tempfile.mkdtemp(dir=scratch))
        untimed = 1 if self.counts else 1 + period
        values = values | {"output": home / "run", "steps": untimed + math.ceil(timed / period) * period}
        _job(values).replace(**self.settings).save(home / "job.toml")
        probe = {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("probe")), os.environ.get("PYTHONPATH", "")]),
            "PROBE_LOG": str(home / "steps.jsonl"),
            "PROBE_COUNT": str(untimed - 1),
            "NBTRAIN_CACHE": str(scratch / "cache"),
        }
        command = [word.format(job=home / "job.toml", **values) for word in shlex.split(self.command)]
        _, resident = measure(command, os.environ | probe)
        rows = [json.loads(line) for line in (home / "steps.jsonl").read_text().splitlines()]
        if not self.counts:
            for name in ("flops", "launches", "trained"):
                self.counts[name] = sum(row[name] for row in rows[1:untimed]) // period
        ends = [row["time"] for row in rows[untimed - 1 :: period]]
        self.seconds += [(after - before) / period for before, after in itertools.pairwise(ends)]
        self.peak_gib = max(self.peak_gib, rows[-1].get("card_bytes", 0) / GIB or resident)

    def row(self, ours: Contender, best_rate: float) -> str:
        """Return this contender's row of the Markdown table."""
        mean = statistics.mean(self.seconds)
        flops = self.counts["flops"]
        cells = [
            self.name,
            f"{mean:.3g} ({min(self.seconds):.3g} to {max(self.seconds):.3g})",
            f"{mean / statistics.mean(ours.seconds):.2f}",
            f"{flops / 1e12:.3g}",
            f"{flops / ours.counts['flops']:.3f}",
            f"{flops / mean / best_rate:.0%}",
            f"{self.counts['launches']:,}",
            f"{self.peak_gib:.2f}",
            f"{self.counts['trained']:,}",
        ]
        return f"| {' | '.join(cells)} |"


def _job(values: dict[str, Any]) -> nbtrain.Job:
    shared = {name: values[name] for name in ("model", "class_images", "output", "steps", "resolution", "rank")}
    return nbtrain.Job(
        images=values["photos"],
        prompt=PROMPT,
        class_prompt=CLASS_PROMPT,
        generate_class_images=False,
        targets="attention",
        buckets=False,
        preview_every=0,
        device=values["device"],
        precision=values["precision"].replace("no", "fp32"),
        **shared,
    )


def write_pictures(photos: Path, resolution: int, scratch: Path) -> dict[str, Path]:
    """Write the photos' square crops, and their mirror images as class images, and return both folders."""
    folders = {"photos": scratch / "photos/1_sks dog", "class_images": scratch / "class/1_dog"}
    job = nbtrain.Job(model="sd15", images=photos, prompt=PROMPT, output="none", resolution=resolution, buckets=False)
    report = nbtrain.check(job)
    for folder in folders.values():
        folder.mkdir(parents=True)
    # An even number, so that a trainer which mixes both kinds never has half a batch.
    photos_in_pairs = list(report.photos)
    if len(photos_in_pairs) % 2:
        photos_in_pairs.append(photos_in_pairs[0])
    for index, photo in enumerate(photos_in_pairs):
        report.crop(photo).save(folders["photos"] / f"{index}.png")
        ImageOps.mirror(report.crop(photo)).save(folders["class_images"] / f"{index}.png")
    return folders


def product_rate(device: str, precision: str) -> float:
    """Return the FLOPs a second in the best of five large matrix products."""
    import torch

    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
    matrix = torch.randn(4096, 4096, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * 4096**3 / min(seconds)


def main() -> None:
    """Let the contenders take turns, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--model", default="sd15", choices=["sd15", "sd21", "sdxl", "z-image"])
    parser.add_argument("--blocks", type=int, help="for Z-Image: how many of its 30 main blocks to keep")
    parser.add_argument("--ours", nargs="+", choices=OURS, default=list(OURS), help="ratios are to the first")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="where random models are kept")
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], help="default: nbtrain's choice here")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each turn")
    options = parser.parse_args()
    machine = hardware.probe()
    precision = options.precision or usual_precision(machine)
    command = f"{shlex.quote(sys.executable)} -m nbtrain train {{job}}"
    contenders = []
    for name in options.ours:
        period = ModelJob(model=options.model, **OURS[name]).prior_every
        contenders.append(Contender(f"nbtrain, {name}", command, OURS[name], period))
    contenders += [Contender(*peer) for peer in options.peer]
    ours = contenders[0]
    with tempfile.TemporaryDirectory() as scratch:
        values = write_pictures(options.photos, options.resolution, Path(scratch)) | {
            "model": random_model(options.model, options.models, options.blocks),
            "resolution": options.resolution,
            "rank": options.rank,
            "precision": precision.replace("fp32", "no"),
            "device": machine.device,
        }
        for _, contender in itertools.product(range(options.turns), contenders):
            contender.take_turn(values, options.steps, Path(scratch))
    rate = product_rate(machine.device, precision)
    print(f"{options.model}, {options.resolution} px, {precision}, {machine.name}: {rate / 1e12:.3g} TFLOP/s at best")
    print("| Trainer | Seconds | Ratio | TFLOP | Ratio | Of the best rate | Launches | Peak GiB | Trained weights |")
    print("|---" * 9 + "|", *(contender.row(ours, rate) for contender in contenders), sep="\n")
    if len({contender.counts["trained"] for contender in contenders}) > 1:
        raise SystemExit("The contenders train different numbers of weights. Give them the same rank and targets.")


if __name__ == "__main__":
    main()
