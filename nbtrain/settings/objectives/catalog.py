"""List the objectives' specs, and find the one that a job asks for."""

from __future__ import annotations

from nbtrain.settings.objectives.pairs import PairsSpec
from nbtrain.settings.objectives.spec import ObjectiveSpec, Settings
from nbtrain.settings.objectives.subject import SubjectSpec

OBJECTIVES: tuple[ObjectiveSpec, ...] = (
    PairsSpec(),
    SubjectSpec(),  # last, since it needs no setting
)


def objective_for(settings: Settings) -> ObjectiveSpec:
    """Return the first objective that these settings ask for."""
    return next(objective for objective in OBJECTIVES if objective.is_chosen(settings))
