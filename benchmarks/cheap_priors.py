"""Measure whether cheaper kinds of prior preservation still teach the practice subject and protect its class."""

from __future__ import annotations

import argparse
import statistics
import tempfile

import nbtrain
from nbtrain.practice import judge, world

KINDS = {
    "default": {},
    "class_guided_share = 0.5": {"class_guided_share": 0.5},
    "prior_teacher = true": {"prior_teacher": True},
}
PICTURES = 32


def silent(event: object) -> None:
    """Ignore an event, so that no progress bar is shown."""
    pass


def main() -> None:
    """Train with each kind of prior, and print how often the subject shows for each prompt."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        demo = nbtrain.practice_job(scratch).replace(preview_every=0)
        prompts = {"subject": demo.prompt, "in the snow": f"{demo.prompt} in the snow", "class": demo.class_prompt}
        for number, (kind, settings) in enumerate(KINDS.items()):
            shown: dict[str, list[int]] = {name: [] for name in prompts}
            for seed in range(options.seeds):
                run = nbtrain.train(demo.replace(seed=seed, output=f"{scratch}/{number}-{seed}", **settings), silent)
                for name, prompt in prompts.items():
                    pictures = run.sample(prompt, PICTURES, 100 * seed, on_event=silent)
                    shown[name].append(sum(judge.shows(picture, world.SUBJECTS[0]) for picture in pictures))
            rates = (f"{name} {statistics.mean(each) / PICTURES:.0%} {each}" for name, each in shown.items())
            print(f"{kind}: the subject shows in", ", ".join(rates), flush=True)


if __name__ == "__main__":
    main()
