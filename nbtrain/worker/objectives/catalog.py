"""List the objectives, and find a photo's."""

from __future__ import annotations

from nbtrain.data.photos import Photo
from nbtrain.worker.objectives.objective import Objective
from nbtrain.worker.objectives.pairs import Pairs
from nbtrain.worker.objectives.subject import Subject

OBJECTIVES: tuple[Objective, ...] = (
    Pairs(),
    Subject(),  # last, since it applies to any photo
)


def objective_of(photo: Photo) -> Objective:
    """Return the first objective that applies to `photo`."""
    return next(objective for objective in OBJECTIVES if objective.applies_to(photo))
