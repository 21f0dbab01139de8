"""Teach a subject or a style from captioned photos, as DreamBooth does."""

from __future__ import annotations

from collections.abc import Callable

from PIL import Image
from torch import Tensor

from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.settings.job import Job
from nbtrain.worker.families.values import SamplingSettings, Tensors


class Subject:
    """The objective in which the caption is the only input, and a preview is judged by eye."""

    def applies_to(self, photo: Photo) -> bool:
        """Return True, since any photo can be trained on by itself."""
        return True

    def input_images(self, photo: Photo, reader: PhotoReader) -> dict[str, Image.Image]:
        """Return no images."""
        return {}

    def input_dropout(self, job: Job) -> float:
        """Return 0, since there is no input to drop. The job's `caption_dropout` still applies."""
        return 0.0

    def batch_inputs(self, cached: Tensors, is_dropped: bool) -> Tensors:
        """Return no tensors."""
        return {}

    def preview_inputs(
        self, photo: Photo, job: Job, settings: SamplingSettings, read_cached: Callable[[], Tensors]
    ) -> tuple[SamplingSettings, list[Tensor]]:
        """Return the settings unchanged, since the preview comes from its prompt alone."""
        return settings, []

    def reference_images(self, photo: Photo, reader: PhotoReader) -> list[Image.Image]:
        """Return no images, since a prompt has no single right answer."""
        return []

    def present(self, result: Image.Image, references: list[Image.Image]) -> tuple[Image.Image, dict[str, str]]:
        """Return the result as it is."""
        return result, {}
