"""Break a run at seeded random moments, run it again, and compare its weights with an unbroken run's.

The worker or its parent is killed in every stage and in the middle of saves. Some cases also lose the local disk, fill
it, or lose the mirror for a while. Needs Linux.

With --sequences, two machines take turns at a run on a troubled Drive instead: tests/support/histories.py.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file

import nbtrain
from nbtrain import events
from nbtrain.mirroring import mirror

STEPS = 12
MOMENTS = ("checking the installation", "encoding text", "class images", "encoding photos", "loading the model")
MOMENTS += ("training", "saving", "saving", "previews", "exporting")
FAULTS = (
    "kill worker",
    "kill parent",
    "kill both and wipe the disk",
    "fill the disk, then kill",
    "drop the mirror, then kill",
)


def make_job(home: Path, mirrored: bool) -> nbtrain.Job:
    """Return a short job that has every kind of state that a resume must restore."""
    brief = {"steps": STEPS, "batch_size": 1, "num_class_images": 3, "sample_steps": 2, "rank": 4}
    state = {"gradient_accumulation": 2, "ema": True, "train_text_encoder": True, "lr_schedule": "cosine"}
    return nbtrain.practice_job(home).replace(
        output=home / "drive/run", mirror=mirrored, checkpoint_every=2, preview_every=5, **brief, **state
    )


def victim(home: Path, moment: str, occurrence: int, delay: float, fault: str) -> None:
    """Play the notebook's kernel: train, and cause `fault` at the given occurrence of the stage `moment`."""
    seen = Counter[str]()
    mirror.RETRY_SECONDS = 0.05

    def listen(event: events.Event) -> None:
        stage = "training" if isinstance(event, events.Step) else getattr(event, "stage", None)
        if stage is None:
            return
        seen[stage] += 1
        [worker] = psutil.Process().children() or [None]
        if stage == "loading the model" and fault.startswith("drop"):
            (home / "drive").rename(home / "unmounted")
        if stage == "loading the model" and fault.startswith("fill") and worker:
            # The system then fails every write past this size, as a full disk does.
            worker.rlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        last_save = fault.startswith("fill") and seen["training"] > STEPS
        if worker and ((stage == moment and seen[stage] == occurrence) or last_save):
            time.sleep(delay)
            (home / "struck").write_text(stage)
            if fault != "kill parent":
                worker.kill()
            if fault != "kill worker":
                os.kill(os.getpid(), signal.SIGKILL)

    with suppress(nbtrain.TrainingError):
        nbtrain.train(home / "job.toml", listen)


def finish(home: Path) -> dict[str, object]:
    """Run the job to its end in a fresh process, and return the command's JSON."""
    done = subprocess.run(
        [sys.executable, "-m", "nbtrain", "train", home / "job.toml", "--json"],
        env=environment(home),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{home} could not be finished:\n{done.stderr}")
    return dict(json.loads(done.stdout))


def environment(home: Path) -> dict[str, str]:
    """Return the environment for a case, which has a cache of its own."""
    return os.environ | {"NBTRAIN_CACHE": str(home / "cache"), "OMP_NUM_THREADS": "1"}


def weights(result: dict[str, object]) -> dict[str, bytes]:
    """Return the bytes of each tensor that a finished job exported."""
    return {name: value.tobytes() for name, value in load_file(str(result["weights"])).items()}


def run_case(home: Path, seed: int, index: int, expected: dict[str, bytes]) -> bool:
    """Break one run and finish it, and return whether its weights equal the unbroken run's."""
    rng = random.Random(f"{seed} {index}")
    moment = MOMENTS[index % 10]
    fault = FAULTS[(index + index // 10) % 5]
    if fault.startswith(("fill", "drop")) and moment in MOMENTS[:5]:
        moment = rng.choice(["training", "saving"])
    occurrence = rng.randint(1, {"training": STEPS, "saving": STEPS // 2, "previews": 3}.get(moment, 1))
    delay = rng.uniform(0, 0.015 if moment in ("saving", "exporting") else 0.08)
    make_job(home, mirrored="wipe" in fault or "mirror" in fault).save(home / "job.toml")
    arguments = json.dumps([moment, occurrence, delay, fault])
    subprocess.run([sys.executable, __file__, "--victim", home, arguments], env=environment(home), check=False)
    if (home / "unmounted").exists():
        (home / "unmounted").rename(home / "drive")
    if "wipe" in fault:
        for lost in ("cache", "photos"):
            shutil.rmtree(home / lost, ignore_errors=True)
    result = finish(home)
    same = weights(result) == expected
    print(
        f"{index:3} {'same' if same else 'DIFFERENT'}: {fault} in {(home / 'struck').read_text()}; resumed from"
        f" {result['resumed_from']}",
        flush=True,
    )
    shutil.rmtree(home)
    return same


def run_sequences(count: int, seed: int) -> Counter[str]:
    """Run random histories, and return a tally of their moves. The first that breaks a rule raises."""
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import histories, tiny

    with tempfile.TemporaryDirectory() as scratch:
        histories.run_sequences(tiny.Models(Path(scratch))["sd15"], count, seed)
    return histories.tally


def main() -> None:
    """Run the cases or the sequences, and exit with 1 if any ends with other weights."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=range(50))
    parser.add_argument("--sequences", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=2)
    parser.add_argument("--victim", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.victim:
        victim(Path(options.victim[0]), *json.loads(options.victim[1]))
        return
    if options.sequences:
        shares = [len(range(index, options.sequences, options.parallel)) for index in range(options.parallel)]
        with ProcessPoolExecutor(options.parallel) as processes:
            tally = sum(processes.map(run_sequences, shares, itertools.count(options.seed)), Counter[str]())
        print(f"{tally.pop('sequences')} sequences kept every rule, with", dict(tally))
        return
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.parallel) as pool:
        unbroken = Path(scratch, "unbroken")
        make_job(unbroken, mirrored=False).save(unbroken / "job.toml")
        expected = weights(finish(unbroken))
        results = list(
            pool.map(lambda index: run_case(Path(scratch, str(index)), options.seed, index, expected), options.cases)
        )
    print(f"{sum(results)} of {len(results)} runs ended with the unbroken run's weights")
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
