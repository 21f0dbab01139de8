"""Add up what a user waits for, from Run All to the file."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from nbtrain.core.files import GIB
from nbtrain.planning.estimate import Estimate
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.setup import Setup
from nbtrain.settings.fast_recipe import USUAL_PHOTOS
from nbtrain.settings.interludes import previews_after, saves_after
from nbtrain.settings.job import Job

# These are assumptions about free Colab. None has been measured there.
VISIT_MINUTES = 120
_INSTALL_SECONDS = 30
_START_SECONDS = {"cuda": 20, "mps": 4, "cpu": 4}  # a worker imports torch and diffusers, and checks them
_DOWNLOAD_BYTES_PER_SECOND = 100e6
_DISK_BYTES_PER_SECOND = 200e6


@dataclass(frozen=True)
class PictureCounts:
    """How many pictures the user has brought."""

    photos: int = USUAL_PHOTOS
    own_class_images: tuple[int, ...] = (0,)
    """One count for each class prompt."""

    def class_images_to_generate(self, job: Job) -> int:
        """Return the number that the job lacks, over all of its class prompts."""
        if not (job.preserves_prior and job.generate_class_images):
            return 0
        return sum(max(0, job.num_class_images - own) for own in self.own_class_images)


class Wait(StrEnum):
    """A part of a job's time. The values appear in a plan."""

    INSTALL = "install"
    DOWNLOAD = "download"
    LOADING = "loading"
    ENCODING = "encoding"
    CLASS_IMAGES = "class images"
    TRAINING = "training"
    PREVIEWS = "previews"
    SAVING = "saving"


def preparation_seconds(
    estimate: Estimate, setup: Setup, hardware: Hardware, counts: PictureCounts
) -> dict[Wait, float]:
    """Return the time of each part that comes before the first step, with nothing in nbtrain's cache."""
    spec = estimate.base.spec
    start = _START_SECONDS[setup.device]
    denoiser = estimate.file_bytes(spec.denoiser)
    load_encoders = sum(estimate.file_bytes(part) for part in ("vae", *spec.text_encoders)) / _DISK_BYTES_PER_SECOND
    load_denoiser = denoiser / _DISK_BYTES_PER_SECOND
    pictures = counts.photos + sum(counts.own_class_images)
    encoding = estimate.text_seconds(setup, hardware) + pictures * estimate.encode_seconds(setup, hardware)
    class_images = counts.class_images_to_generate(estimate.job) * estimate.class_image_seconds(setup, hardware)
    if class_images:
        load_denoiser *= 2

    missing = max(0.0, estimate.download() - hardware.downloaded_gib * GIB)
    if estimate.base.downloads_denoiser_apart and setup.processes == 1:
        spare = min(denoiser, missing) / _DOWNLOAD_BYTES_PER_SECOND - start
        if spare >= load_encoders + encoding:  # all that is then done while the denoiser downloads
            load_encoders = encoding = 0.0

    return {
        Wait.INSTALL: 0.0 if hardware.is_this_machine else _INSTALL_SECONDS,
        Wait.DOWNLOAD: missing / _DOWNLOAD_BYTES_PER_SECOND,
        Wait.LOADING: start + load_encoders + load_denoiser,
        Wait.ENCODING: encoding,
        Wait.CLASS_IMAGES: class_images,
    }


def training_seconds(
    estimate: Estimate, setup: Setup, hardware: Hardware, steps: int, step_seconds: float
) -> dict[Wait, float]:
    """Return the time of this many steps, of their previews, and of their checkpoints and the export."""
    job = estimate.job
    training = steps * step_seconds
    previews = previews_after(job, 0, steps)
    saves = saves_after(job, 0, steps, training)
    return {
        Wait.TRAINING: training,
        Wait.PREVIEWS: previews * estimate.preview_seconds(setup, hardware),
        Wait.SAVING: (saves * estimate.checkpoint(setup) + estimate.export()) / _DISK_BYTES_PER_SECOND,
    }
