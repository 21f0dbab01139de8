"""Measure on google/ddpm-cifar10-32 what each way of saving work does to a default job's result.

PHOTOS holds a folder of JPEGs for each subject. With `--shorter 4`, a job has a quarter of the steps and of the class
images, at four times the rate. So each class image is seen as often as in the job of full length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trials
from ddpm_trial import CLASS, SIDE, Training, generated, split
from diffusers.models.attention_processor import Attention
from quality_ddpm import differences
from torch import Tensor
from trials import Journal, Point

from nbtrain.settings.job import ModelJob

STEPS = 800
RATE = 1e-4
CLASS_IMAGES = 100
SMALL_SIDE = 24
SPARSE = {"class_prompt": CLASS, "prior_every": 4, "num_class_images": 25}
PUBLISHED = "the prior in every step"
ALONE = "no prior"
SMALLER = "no prior, and the first half at 24 px"
ROUTED = "no prior, and half of the tokens routed past attention"
SHORTER = "no prior, and as few FLOPs by fewer steps"
WAYS: dict[str, dict[str, Any]] = {
    PUBLISHED: {"class_prompt": CLASS, "prior_every": 1, "num_class_images": CLASS_IMAGES, "prior_weight": 1},
    "every fourth step, at weight 2": SPARSE | {"prior_weight": 2},
    "every fourth step, at weight 4": SPARSE | {"prior_weight": 4},
    "every fourth step, with the teacher": SPARSE | {"prior_weight": 4, "prior_teacher": True, "num_class_images": 16},
    ALONE: {},
    SMALLER: {},
    SHORTER: {"steps": round(STEPS * (1 + (SMALL_SIDE / SIDE) ** 2) / 2)},
    ROUTED: {},
}


@dataclass(frozen=True)
class Trial:
    """One of `WAYS` on one subject. The seed also chooses the held-out photo."""

    way: str
    photos: str
    seed: int
    shorter: int


def losses(trial: Trial) -> list[Point]:
    """Train, and return the losses at the end as ratios to the base model's."""
    settings = {"steps": STEPS} | WAYS[trial.way]
    job = ModelJob(model="sd15", seed=trial.seed, learning_rate=RATE * trial.shorter, **settings)
    photos, sets, before = split(Path(trial.photos), trial.seed)
    class_images = []
    if job.class_prompt:
        class_images = generated(CLASS_IMAGES // trial.shorter)[: job.num_class_images // trial.shorter]
    training = Training(job, photos, class_images)
    if trial.way == ROUTED:
        torch.manual_seed(trial.seed)
        for layer in training.model.modules():
            if isinstance(layer, Attention):
                layer.forward = functools.partial(_for_half_of_the_tokens, layer.forward)

    steps = job.steps // trial.shorter
    while training.step < steps:
        if trial.way == SMALLER:
            training.side = SMALL_SIDE if training.step < steps / 2 else SIDE
        training.advance()
    return [training.judged(sets, before)]


def _for_half_of_the_tokens(attend: Callable[..., Tensor], features: Tensor, **options: Any) -> Tensor:
    """Apply an attention block to a random half of the positions. The others go past it unchanged."""
    tokens = features.flatten(2)
    chosen = torch.randperm(tokens.shape[2])[: tokens.shape[2] // 2]
    attended = attend(tokens[:, :, chosen, None].contiguous(), **options)
    return tokens.index_copy(2, chosen, attended[..., 0]).view(features.shape)


def main() -> None:
    """Print each way's losses, and how they differ from those of the job that does without it."""
    parser = trials.parser(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--shorter", type=int, default=4)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    options = parser.parse_args()
    journal = Journal(options.results / "savings.jsonl", options.workers)
    subjects = sorted(options.photos.glob("*/"))
    results = {}
    for way in options.ways:
        tried = [Trial(way, str(subject), seed, options.shorter) for seed, subject in enumerate(subjects)]
        results[way] = list(journal.results(losses, tried).values())
        usual = ALONE if way in (SMALLER, SHORTER, ROUTED) else PUBLISHED
        if way != usual and usual in results:
            print(f"{way}, against {usual}:", differences(results[usual], results[way]), flush=True)
    trials.print_table({way: trials.averaged(each) for way, each in results.items()}, digits=4)


if __name__ == "__main__":
    main()
