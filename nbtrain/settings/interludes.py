"""Count the saves and previews that come between a job's steps, for the plan and for the timed pace."""

from __future__ import annotations

import math

from nbtrain.settings.job import Job


def saves_after(job: Job, done: int, steps: int, training_seconds: float) -> float:
    """Return the number of checkpoints from step `done` to the last of `steps`, if those steps take so long."""
    by_time = training_seconds // (60 * job.checkpoint_minutes) + 1
    return max(by_time, _times_after(done, steps, job.checkpoint_every))


def previews_after(job: Job, done: int, steps: int) -> int:
    """Return the number of previews from step `done` to the last of `steps`."""
    return _times_after(done, steps, job.preview_every)


def _times_after(done: int, steps: int, every: int) -> int:
    """Return how often something happens after step `done`, if it does at each multiple of `every` and at the end."""
    if not every:
        return 0
    return math.ceil(steps / every) - done // every
