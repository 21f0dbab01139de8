"""Add up what a user waits for, from Run All to the file."""

from __future__ import annotations

import math
from enum import StrEnum

from nbtrain.core.files import GIB
from nbtrain.planning.estimate import Estimate
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.setup import Setup

# These are assumptions about free Colab. None has been measured there.
VISIT_MINUTES = 120
_INSTALL_SECONDS = 30
_START_SECONDS = {"cuda": 20, "mps": 4, "cpu": 4}  # a worker imports torch and diffusers, and checks them
_DOWNLOAD_BYTES_PER_SECOND = 100e6
_DISK_BYTES_PER_SECOND = 200e6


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


def preparation_seconds(estimate: Estimate, setup: Setup, hardware: Hardware, photos: int) -> dict[Wait, float]:
    """Return the time of each part that comes before the first step, with nothing in nbtrain's cache."""
    spec = estimate.base.spec
    start = _START_SECONDS[setup.device]
    denoiser = estimate.file_bytes(spec.denoiser)
    load_encoders = sum(estimate.file_bytes(part) for part in ("vae", *spec.text_encoders)) / _DISK_BYTES_PER_SECOND
    load_denoiser = denoiser / _DISK_BYTES_PER_SECOND
    encoding = estimate.text_seconds(setup, hardware) + photos * estimate.encode_seconds(setup, hardware)
    class_images = estimate.class_image_seconds(setup, hardware)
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
    previews = 0
    if job.preview_every:
        previews = math.ceil(steps / job.preview_every)
    saves = training // (60 * job.checkpoint_minutes) + 1
    if job.checkpoint_every:
        saves = max(saves, math.ceil(steps / job.checkpoint_every))
    return {
        Wait.TRAINING: training,
        Wait.PREVIEWS: previews * estimate.preview_seconds(setup, hardware),
        Wait.SAVING: (saves * estimate.checkpoint(setup) + estimate.export()) / _DISK_BYTES_PER_SECOND,
    }
