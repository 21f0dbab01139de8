"""Train one LoRA on real pretrained weights and real photos, with nbtrain's adapters, draws and optimizers.

The model has no text input, so it is not one of nbtrain's families, and this file has its own loop. Without text it
cannot tell a photo under the class's prompt from the same photo under the subject's, so every prior has class images.
"""

from __future__ import annotations

import functools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional
from trials import Point

import nbtrain
from nbtrain.data.photos import Photo
from nbtrain.models.base import LoraShape
from nbtrain.settings.defaults import Facts, choose_defaults
from nbtrain.settings.job import ModelJob
from nbtrain.worker.adapters import lora
from nbtrain.worker.adapters.weights import trainable
from nbtrain.worker.optimizers import optimizer_class
from nbtrain.worker.profiling.operators import OperatorCount
from nbtrain.worker.seeds import generator_for
from nbtrain.worker.training.draws import Draw, Draws
from nbtrain.worker.training.ema import Ema

MODEL = "google/ddpm-cifar10-32"
SIDE = 32
CLASS = "anything"
CLASS_IMAGES = 16
JUDGED_DRAWS = 24
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")


@dataclass(frozen=True)
class Trial:
    """One job on one subject."""

    settings: tuple[tuple[str, Any], ...]
    """The job's settings, as names and values."""
    photos: str
    """One subject's folder. The folders beside it have the other pictures."""
    seed: int
    """The job's seed, which also chooses the held-out photo."""
    tflop: tuple[float, ...] = ()
    """The budgets at which it is judged. Without any, it is judged after the job's own steps."""

    @property
    def job(self) -> nbtrain.Job:
        """Return the job with the trial's settings and seed."""
        return ModelJob(model="sd15", seed=self.seed, **dict(self.settings))


class Training:
    """A LoRA in training, with the steps and the FLOPs that it has used."""

    def __init__(self, job: nbtrain.Job, photos: list[Tensor], class_images: list[Tensor]) -> None:
        self.job = job
        self.model = _base()
        self.step = 0
        self.flops = 0
        self.weights = _with_adapters(self.model, job)
        self.adapters = lora.LoraSwitch(self.model, torch.float32)
        kind = optimizer_class(job.first_optimizer)
        self.optimizer = kind(self.weights.values(), lr=job.learning_rate, weight_decay=job.weight_decay)
        self.average = None
        if job.ema:
            self.average = Ema(self.weights, job.ema_decay, offloaded=False)
        self.pictures = [*photos, *class_images]
        size = (SIDE, SIDE)
        listed = [Photo("", str(index), "", "", size, size, class_prompt=job.class_prompt) for index in range(99)]
        self.draws = Draws(job, listed[: len(photos)], {CLASS: listed[len(photos) : len(self.pictures)]})
        self._flops_by_shape: dict[tuple[int, int], int] = {}
        self.side = SIDE
        """The size to which the next step's pictures are scaled."""

    def advance(self) -> None:
        """Make one step. FLOPs are counted only once for each shape of batch, since counting is slow."""
        draws = self.draws.step(self.step)
        shape = (len(draws), self.side)
        if shape in self._flops_by_shape:
            self._update(draws)
        else:
            with OperatorCount() as count:
                self._update(draws)
            self._flops_by_shape[shape] = count.flops
        self.step += 1
        self.flops += self._flops_by_shape[shape]
        if self.average:
            self.average.update(self.step)

    def judged(self, sets: dict[str, list[Tensor]], before: dict[str, float]) -> Point:
        """Return the loss on each set of pictures, as a ratio to the base model's loss `before`."""
        judge = _base()
        _with_adapters(judge, self.job)
        judge.load_state_dict(dict((self.average or self.weights).items()), strict=False)
        lora.LoraSwitch(judge, torch.float32).switch_on()
        ratios = {name: _loss(judge, pictures) / before[name] for name, pictures in sets.items()}
        return {"steps": self.step, "TFLOP": self.flops / 1e12, **ratios}

    def _update(self, draws: list[Draw]) -> None:
        rows = [self._row(draw) for draw in draws]
        noisy, timesteps, target = (torch.cat(column) for column in zip(*rows, strict=True))
        self.adapters.switch_on()
        errors = (self.model(noisy, timesteps).sample - target).square().flatten(1).mean(1)
        (errors @ torch.tensor([draw.weight for draw in draws])).backward()
        self.adapters.switch_off()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), self.job.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _row(self, draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
        random = torch.Generator().manual_seed(draw.seed)
        noise = torch.randn(1, 3, self.side, self.side, generator=random)
        level = torch.rand(1, generator=random)
        if draw.level is not None:
            level = torch.tensor([draw.level])
        picture = self.pictures[int(draw.photo.file)]
        if self.side != SIDE:
            picture = functional.interpolate(picture, self.side, mode="bicubic", antialias=True)
        noisy, timesteps = _noised(picture, noise, level)
        if draw.is_class_image and self.job.prior_teacher:
            return noisy, timesteps, self.model(noisy, timesteps).sample
        return noisy, timesteps, noise


def losses(trial: Trial) -> list[Point]:
    """Train, and return the losses at each budget as ratios to the base model's.

    The FLOPs leave out the class images, which are the same for all recipes.
    """
    job = trial.job
    (photos, sets, before) = split(Path(trial.photos), trial.seed)
    defaults = choose_defaults(job.given(), Facts(photos=len(photos)))
    counted = job.with_values({name: defaults[name].value for name in ("steps", "rank") if name not in job.given()})
    class_images = []
    if job.class_prompt:
        class_images = generated(CLASS_IMAGES)
    training = Training(counted, photos, class_images)
    points = []
    for budget in trial.tflop or [None]:
        if budget:
            while training.flops < budget * 1e12:
                training.advance()
        else:
            while training.step < training.job.steps:
                training.advance()
        points.append(training.judged(sets, before))
    return points


@functools.cache
def split(folder: Path, seed: int) -> tuple[list[Tensor], dict[str, list[Tensor]], dict[str, float]]:
    """Return the photos to train on, the sets to judge by, and the base's loss on each set."""
    photos = _read(folder)
    base = _base()
    held_out = photos.pop(seed % len(photos))
    others = []
    for other in sorted(folder.parent.glob("*/")):
        if other != folder:
            others += _read(other)
    sets = {"held out": [held_out], "other pictures": others}
    return photos, sets, {name: _loss(base, pictures) for name, pictures in sets.items()}


@torch.no_grad()
def _loss(model: Any, pictures: list[Tensor]) -> float:
    """Return the loss at fixed, evenly spaced noise levels, with the same noise every time."""
    clean = torch.cat([pictures[index % len(pictures)] for index in range(JUDGED_DRAWS)])
    noise = torch.randn(clean.shape, generator=generator_for("judge"))
    noisy, timesteps = _noised(clean, noise, (torch.arange(JUDGED_DRAWS) + 0.5) / JUDGED_DRAWS)
    rows = zip(noisy.split(4), timesteps.split(4), noise.split(4), strict=True)
    return statistics.mean((model(*given).sample - target).square().mean().item() for *given, target in rows)


def _base() -> Any:
    return UNet2DModel.from_pretrained(MODEL).requires_grad_(False).to(memory_format=torch.channels_last)


def _with_adapters(model: Any, job: nbtrain.Job) -> dict[str, torch.nn.Parameter]:
    layers = [name for name in lora.layers_of(model) if name.endswith(ATTENTION)]
    lora.attach(model, dict.fromkeys(layers, LoraShape(rank=job.rank, alpha=job.alpha)))
    weights = trainable(model)
    lora.initialise(weights, job.seed)
    return weights


@functools.cache
def _scheduler() -> Any:
    return DDPMScheduler.from_pretrained(MODEL)


def _noised(clean: Tensor, noise: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    timesteps = (levels * len(_scheduler())).long()
    return _scheduler().add_noise(clean, noise, timesteps), timesteps


@functools.cache
@torch.no_grad()
def generated(count: int) -> list[Tensor]:
    """Return pictures that the base model has drawn."""
    model = _base()
    sampler = DPMSolverMultistepScheduler.from_config(_scheduler().config)
    pictures = torch.randn(count, 3, SIDE, SIDE, generator=generator_for("class images"))
    sampler.set_timesteps(20)
    for timestep in sampler.timesteps:
        pictures = sampler.step(model(pictures, timestep).sample, timestep, pictures).prev_sample
    return list(pictures.clamp(-1, 1).split(1))


def _read(folder: Path) -> list[Tensor]:
    squares = [ImageOps.fit(Image.open(file).convert("RGB"), (SIDE, SIDE)) for file in sorted(folder.glob("*.jpg"))]
    return [torch.from_numpy(np.array(square)).permute(2, 0, 1)[None].contiguous() / 127.5 - 1 for square in squares]
