"""Measure quality against time on the practice model, for the fast recipe and diffusers' DreamBooth script.

Each job is a command of its own, timed from its start to its end, with nothing cached. Both train the text encoder, at
rank 8 and at their own best rate. The script takes one prompt for all photos, so nbtrain gets no captions either.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import trials
from practice_trial import judged, scratch, silent
from quality_practice import FIRST_RATE, TEST_SUBJECTS, TUNING_SUBJECTS, verdict
from trials import Journal, Point

import nbtrain

# The steps at which each is tuned, and those at which it is measured.
STEPS = {"diffusers": (200, (100, 200, 400)), "fast": (200, (100, 200, 300))}


@dataclass(frozen=True)
class Trial:
    """One timed job."""

    script: str | None
    """The path of diffusers' script, or None for nbtrain."""
    learning_rate: float
    steps: int
    subject: int
    seed: int


def timed(trial: Trial) -> list[Point]:
    """Run the trial's command, and return its seconds and its quality."""
    with scratch() as folder:
        demo = nbtrain.practice_job(folder, trial.subject)
        job = demo.replace(learning_rate=trial.learning_rate, steps=trial.steps, seed=trial.seed, preview_every=0)
        if trial.script:
            command = _theirs(trial.script, job)
            weights = Path(job.output, "pytorch_lora_weights.safetensors")
        else:
            command = _ours(job, folder / "job.toml")
            weights = None
        began = time.perf_counter()
        subprocess.run(command, env=os.environ | {"NBTRAIN_CACHE": str(folder)}, capture_output=True, check=True)
        seconds = time.perf_counter() - began
        lora = nbtrain.Lora(weights or nbtrain.Run(job.output).weights, "practice")
        found = judged(lambda *order: lora.sample(*order, output=folder, on_event=silent), job, trial.subject)
    return [{"steps": trial.steps, "seconds": seconds, **found}]


def _ours(job: nbtrain.Job, file: Path) -> list[str]:
    job.replace(recipe="fast", batch_size=1, lr_schedule="constant", captions={}).save(file)
    return [sys.executable, "-m", "nbtrain", "train", str(file)]


def _theirs(script: str, job: nbtrain.Job) -> list[str]:
    """Return the script's command, with the demo's batch, schedule and number of class images."""
    options = {
        "pretrained_model_name_or_path": nbtrain.practice_model(),
        "instance_data_dir": job.images,
        "instance_prompt": job.prompt,
        "class_data_dir": f"{job.output}-class",
        "class_prompt": job.class_prompt,
        "num_class_images": job.num_class_images,
        "sample_batch_size": 8,
        "output_dir": job.output,
        "resolution": 64,
        "rank": job.rank,
        "train_batch_size": job.batch_size,
        "max_train_steps": job.steps,
        "learning_rate": job.learning_rate,
        "lr_scheduler": job.lr_schedule,
        "lr_warmup_steps": 0,
        "seed": job.seed,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, script, "--with_prior_preservation", "--train_text_encoder", *flags]


def tuned(journal: Journal, script: str | None, steps: int) -> Trial:
    """Return a trial at the rate that does best on the tuning subjects."""

    def score(rate: float) -> float:
        tried = [Trial(script, rate, steps, subject, 0) for subject in TUNING_SUBJECTS]
        return statistics.mean(point["quality"] for [point] in journal.results(timed, tried).values())

    return Trial(script, trials.tuned_rate(score, FIRST_RATE)[0], steps, 0, 0)


def main() -> None:
    """Tune and time both trainers, and print how much sooner the fast recipe reaches the script's best quality."""
    parser = trials.parser(__doc__)
    parser.add_argument("script", help="train_dreambooth_lora.py")
    options = parser.parse_args()
    journal = Journal(options.results / "clock.jsonl", options.workers)
    scripts = {"diffusers": options.script}
    chosen = {name: tuned(journal, scripts.get(name), steps) for name, (steps, _) in STEPS.items()}
    print(*(f"{name}: a rate of {trial.learning_rate:g}" for name, trial in chosen.items()), sep="\n", flush=True)
    results: dict[str, list[list[Point]]] = {name: [] for name in chosen}
    # They take turns, so that both meet the same machine.
    for (seed, subject), name in itertools.product(zip(range(options.seeds), itertools.cycle(TEST_SUBJECTS)), chosen):
        tried = [replace(chosen[name], steps=steps, subject=subject, seed=seed) for steps in STEPS[name][1]]
        results[name].append([point for [point] in journal.results(timed, tried).values()])
    curves = {name: trials.averaged(each) for name, each in results.items()}
    (options.results / "clock.json").write_text(json.dumps(curves))
    trials.print_table(curves, digits=2)
    print(verdict(curves["diffusers"], curves["fast"], "seconds"))


if __name__ == "__main__":
    main()
