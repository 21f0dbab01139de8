"""Download a job's model, and have its text and photos encoded while the denoiser arrives."""

from __future__ import annotations

from nbtrain.core import hosts
from nbtrain.core.cache_lock import using_cache
from nbtrain.kernel import process
from nbtrain.models.base import Base
from nbtrain.models.fetch import fetch, fetch_encoders, lacks_denoiser
from nbtrain.planning.setup import Setup
from nbtrain.resolving.resolved import Resolved
from nbtrain.tasks import Encode


def fetch_while_encoding(resolved: Resolved, setup: Setup) -> Base:
    """Return the fetched model.

    The worker that encodes is ended with the download. Whatever it has not put into the cache by then, or has failed
    at, the job's own worker does and reports.
    """
    base = resolved.base
    job = resolved.pinned
    if setup.processes > 1 or hosts.launched_processes() or not lacks_denoiser(base, job):
        return fetch(base, job)
    encoders = fetch_encoders(base, job)
    data = resolved.data
    with using_cache(), process.Worker(setup.device) as worker:
        worker.start(Encode(setup, resolved.job, encoders, data.photos, data.class_images))
        return fetch(base, job)
