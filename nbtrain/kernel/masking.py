"""Have a worker find the masks that `masks = "auto"` still lacks."""

from __future__ import annotations

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.data.photos import Photo
from nbtrain.kernel import process, warm_worker
from nbtrain.kernel.progress import without_end
from nbtrain.models.helpers import fetch_dino
from nbtrain.planning import hardware
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job
from nbtrain.tasks import FindMasks

_SIDE = 448


def find_missing(job: Job, photos: list[Photo], listener: events.Listener) -> int:
    """Find and cache the masks that these photos lack, and return how many that were."""
    by_digest = {photo.digest: photo for photo in photos if photo.has_auto_mask and not photo.mask}
    missing = list(by_digest.values())
    if not missing:
        return 0
    try:
        dino = fetch_dino()
    except UserError as error:
        raise UserError(f'masks = "auto" needs DINOv2: {error} Or give masks of your own.') from None
    warm_worker.release()
    setup = Setup(_SIDE, hardware.probe(job.device).device)
    process.run_alone(FindMasks(setup, job, missing, dino), without_end(listener))
    return len(missing)
