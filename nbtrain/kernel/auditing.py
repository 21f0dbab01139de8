"""Have a worker measure the photos that the cache lacks, and audit them all."""

from __future__ import annotations

from collections.abc import Iterable

from nbtrain import events
from nbtrain.auditing.audit import Audit, findings_of
from nbtrain.auditing.measures import Measures, cached_file, measured_side
from nbtrain.core.errors import UserError
from nbtrain.data.photos import Photo
from nbtrain.kernel import process, warm_worker
from nbtrain.kernel.progress import without_end
from nbtrain.models.helpers import fetch_dino
from nbtrain.planning import hardware
from nbtrain.planning.setup import Setup
from nbtrain.resolving.resolved import Resolved
from nbtrain.tasks import MeasurePhotos


def audit(resolved: Resolved, listener: events.Listener) -> Audit:
    """Return the audit of a job's photos."""
    measures = measured(resolved, listener)
    listener(events.Finished())
    return Audit(findings_of(resolved.data, measures), resolved.data)


def measured(resolved: Resolved, listener: events.Listener) -> dict[str, Measures]:
    """Return each photo's measures, by its digest."""
    side = measured_side(resolved.resolution)
    photos = {photo.digest: photo for photo in resolved.data.photos}
    measures = _cached(photos.values(), side)
    missing = [photo for digest, photo in photos.items() if digest not in measures]
    if not missing:
        return measures
    try:
        dino = fetch_dino()
    except UserError as error:
        raise UserError(f"The audit needs the image model DINOv2: {error}", code="no_audit_model") from None
    warm_worker.release()
    setup = Setup(side, hardware.probe("cpu" if resolved.job.device == "cpu" else "auto").device)
    process.run_alone(MeasurePhotos(setup, resolved.job, missing, dino), without_end(listener))
    return measures | _cached(missing, side)


def _cached(photos: Iterable[Photo], side: int) -> dict[str, Measures]:
    found = {}
    for photo in photos:
        measures = Measures.load(cached_file(photo.digest, side))
        if measures:
            found[photo.digest] = measures
    return found
