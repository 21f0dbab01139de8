"""Define `Objective`, which says what a batch holds beside a photo and its caption, and how a result is judged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from PIL import Image
from torch import Tensor

from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.settings.job import Job
from nbtrain.worker.families.values import SamplingSettings, Tensors


class Objective(Protocol):
    """One kind of training example.

    Each photo has its own objective, because one step can mix them: the class images of a job on pairs are plain
    photos. Photos with different objectives never share a forward pass.
    """

    def applies_to(self, photo: Photo) -> bool:
        """Return whether `photo` is an example of this kind."""

    def input_images(self, photo: Photo, reader: PhotoReader) -> dict[str, Image.Image]:
        """Return the images that the denoiser is given beside the photo. Their latents are cached under these names."""

    def input_dropout(self, job: Job) -> float:
        """Return the share of draws that get neither these inputs nor a caption."""

    def batch_inputs(self, cached: Tensors, is_dropped: bool) -> Tensors:
        """Return one batch row of the inputs from a photo's cached latents, by their names in `Conditioning`."""

    def preview_inputs(
        self, photo: Photo, job: Job, settings: SamplingSettings, read_cached: Callable[[], Tensors]
    ) -> tuple[SamplingSettings, list[Tensor]]:
        """Return the settings of the preview that goes with a validation photo, and any latents that it starts from."""

    def reference_images(self, photo: Photo, reader: PhotoReader) -> list[Image.Image]:
        """Return the images that this photo's preview is judged against."""

    def present(self, result: Image.Image, references: list[Image.Image]) -> tuple[Image.Image, dict[str, str]]:
        """Return the preview as it is saved, and any PNG metadata that explains its layout."""
