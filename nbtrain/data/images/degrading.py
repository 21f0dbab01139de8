"""Make a source from a good picture: blur, shrink, add noise and compress, as a camera and the web do."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageFilter

from nbtrain.core.files import digest
from nbtrain.settings.job import Job

_MIN_STRENGTH = 0.25
_BEST_JPEG = 95


@dataclass(frozen=True, slots=True)
class Degradation:
    """How one picture is degraded into its source. `quality` is JPEG's, and `seed` is for the noise."""

    scale: float
    blur: float
    noise: float
    quality: int | None
    seed: int

    @classmethod
    def drawn(cls, job: Job, photo_digest: str) -> Self:
        """Return random amounts for one picture, up to the job's. They follow from the job's seed and the picture."""
        seed = int(digest(job.seed, photo_digest)[:8], 16)
        # Of numpy's generators, only this one is promised to stay the same between versions.
        blur, noise, loss = np.random.RandomState(seed).uniform(_MIN_STRENGTH, 1, 3).tolist()
        quality = job.degrade_jpeg
        if quality:
            quality = round(_BEST_JPEG - loss * (_BEST_JPEG - quality))
        return cls(job.degrade or 1, blur * job.degrade_blur, noise * job.degrade_noise, quality, seed)

    def applied(self, picture: Image.Image) -> Image.Image:
        """Return the degraded picture, which is `scale` times smaller."""
        width = max(1, round(picture.width / self.scale))
        height = max(1, round(picture.height / self.scale))
        if self.blur:
            picture = picture.filter(ImageFilter.GaussianBlur(self.blur))
        small = picture.resize((width, height), Image.Resampling.BICUBIC)
        if self.noise:
            noisy = np.random.RandomState(self.seed).normal(np.asarray(small), self.noise)
            small = Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))
        if self.quality:
            file = io.BytesIO()
            small.save(file, "JPEG", quality=self.quality)
            small = Image.open(file).convert("RGB")
        return small
