"""Make a source from a good picture: blur, shrink, add noise and compress, as a camera and the web do."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageFilter

from nbtrain.core.files import digest
from nbtrain.settings.job import Job

_LEAST_SHARE, _BEST_JPEG = 0.25, 95


@dataclass(frozen=True, slots=True)
class Degradation:
    scale: float
    blur: float
    noise: float
    quality: int | None
    seed: int

    @classmethod
    def drawn(cls, job: Job, photo_digest: str) -> Self:
        """Each picture gets its own amounts, up to the job's."""
        seed = int(digest(job.seed, photo_digest)[:8], 16)
        # Of numpy's generators, only this one is promised to stay the same between versions.
        blur, noise, loss = np.random.RandomState(seed).uniform(_LEAST_SHARE, 1, 3).tolist()
        quality = job.degrade_jpeg and round(_BEST_JPEG - loss * (_BEST_JPEG - job.degrade_jpeg))
        return cls(job.degrade or 1, blur * job.degrade_blur, noise * job.degrade_noise, quality, seed)

    def applied(self, picture: Image.Image) -> Image.Image:
        """The small source."""
        width, height = (max(1, round(side / self.scale)) for side in picture.size)
        blurred = picture.filter(ImageFilter.GaussianBlur(self.blur)) if self.blur else picture
        small = blurred.resize((width, height), Image.Resampling.BICUBIC)
        if self.noise:
            noisy = np.random.RandomState(self.seed).normal(np.asarray(small), self.noise)
            small = Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))
        if self.quality:
            small.save(file := io.BytesIO(), "JPEG", quality=self.quality)
            small = Image.open(file).convert("RGB")
        return small
