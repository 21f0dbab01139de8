"""Train each kind of adapter on the practice model, and judge how often its samples show the subject."""

from __future__ import annotations

import argparse
from typing import Any

from practice_trial import scratch, silent

import nbtrain
from nbtrain.practice import judge, world

SAMPLES = 16
KINDS: dict[str, dict[str, Any]] = {
    "lora": {},
    "lokr": {"adapter": "lokr", "rank": 1024, "lokr_factor": 4},
    "loha": {"adapter": "loha"},
    "embedding": {"method": "embedding", "train_text_encoder": False, "learning_rate": 0.05},
}


def main() -> None:
    """Print, for each kind, the samples that show the subject before and after training."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--subject", type=int, default=0)
    options = parser.parse_args()
    toy = world.SUBJECTS[options.subject]
    for kind in options.kinds:
        with scratch() as folder:
            job = nbtrain.practice_job(folder, options.subject).without("class_prompt", "num_class_images")
            run = nbtrain.train(job.replace(steps=options.steps, preview_every=0, **KINDS[kind]), silent)
            counts = []
            for base in (True, False):
                pictures = run.sample(job.prompt, SAMPLES, base=base, on_event=silent)
                counts.append(sum(judge.shows(picture, toy) for picture in pictures))
            print(f"{kind}: {counts[0]} of {SAMPLES} before, {counts[1]} after", flush=True)


if __name__ == "__main__":
    main()
