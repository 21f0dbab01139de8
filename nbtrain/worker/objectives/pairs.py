"""Teach an edit from pairs of images: the model is given a source, and learns to produce its target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from PIL import Image
from torch import Tensor

from nbtrain.core import pictures
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.settings.job import Job
from nbtrain.worker.families.values import SamplingSettings, Tensors


class Pairs:
    """The objective in which the denoiser also sees a source image, and a preview is compared with the true target."""

    def applies_to(self, photo: Photo) -> bool:
        """Return whether the photo has a source, from a file or from a degradation."""
        return photo.is_paired

    def input_images(self, photo: Photo, reader: PhotoReader) -> dict[str, Image.Image]:
        """Return the source, cropped as its target is, and any further ones."""
        return dict(zip(source_names(photo), reader.all_sources(photo), strict=True))

    def input_dropout(self, job: Job) -> float:
        """Return the job's `source_dropout`, which teaches the prediction that `source_guidance` steers away from."""
        return job.source_dropout

    def batch_inputs(self, cached: Tensors, is_dropped: bool) -> Tensors:
        """Return the sources' latents, or zeros if they are dropped."""
        factor = not is_dropped
        return {name: latents * factor for name, latents in cached.items() if name.startswith("source")}

    def preview_inputs(
        self, photo: Photo, job: Job, settings: SamplingSettings, read_cached: Callable[[], Tensors]
    ) -> tuple[SamplingSettings, list[Tensor]]:
        """Return settings for the pair's own size, and its sources' latents."""
        width, height = photo.bucket
        settings = replace(settings, width=width, height=height, source_guidance=job.source_guidance)
        return settings, [read_cached()[name] for name in source_names(photo)]

    def reference_images(self, photo: Photo, reader: PhotoReader) -> list[Image.Image]:
        """Return the first source and the true target."""
        return [reader.source_crop(photo), reader.crop(photo)]

    def present(self, result: Image.Image, references: list[Image.Image]) -> tuple[Image.Image, dict[str, str]]:
        """Return the source, the result and the true target side by side."""
        source, truth = references
        return pictures.side_by_side([source, result, truth]), {pictures.PAIR: "source, result, truth"}


def source_names(photo: Photo) -> list[str]:
    """Return the names under which a pair's sources are cached and batched."""
    return ["source", *(f"source {number}" for number in range(2, len(photo.references) + 2))]
