"""`Policy`: how the rest of nbtrain treats one setting. Each field of `Job` carries its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from pydantic import BaseModel


class Group(StrEnum):
    """Where the form shows a setting, in order. The values are the folds' titles."""

    FIRST_SCREEN = "First screen"
    PROMPTS = "Prompts and class images"
    TRAINING = "Training"
    CROPS = "Crops and captions"
    PAIRS = "Before and after pictures"
    SAVING = "Previews and saving"
    MODEL = "Base model"
    HARDWARE = "Memory and hardware"
    NO_FIELD = "No field"


class Resume(Enum):
    """What happens when a run is continued with another value."""

    FIXED = auto()
    """Refused: it decides the shape of what is stored, or which picture and noise each step gets."""
    BY_EFFECT = auto()
    """Judged by what it leads to, such as the photos or the base model's content, so that files may move."""
    ADJUSTABLE = auto()
    """Listed, and applied to the steps to come. Refused if there are none."""
    LISTED = auto()
    """Listed, and accepted for a finished run too."""
    FREE = auto()
    """Applied without a word, since the result changes by rounding at most."""


@dataclass(frozen=True)
class PathKind:
    """What a setting that names a place accepts besides a path, and how that path is treated."""

    stand_in: str
    """What a shared job says in place of a path on this machine."""
    takes_hub_id: bool = False
    takes_preset: bool = False
    takes_name: bool = False
    """A bare word that is no file here stays a word."""
    holds_pictures: bool = False
    words: tuple[str, ...] = ()
    """Values that are no path."""
    is_created: bool = False
    """It need not exist, so its spelling is not matched against the disk's."""


@dataclass(frozen=True)
class Policy:
    """Where the form shows a setting, what changing it does to a resumed run, and what depends on it."""

    group: Group
    resume: Resume
    _: KW_ONLY
    path: PathKind | None = None
    private: bool = False
    """It is left out of a shared job."""
    photos: bool = False
    """It decides what `check` shows."""
    pace: bool = False
    """With another value, a step's measured time no longer holds."""
    text: bool = False
    """It decides how a loaded model reads text."""
    per_machine: bool = False
    """It was chosen for the machine that trained, and goes back to `auto` when the run is opened."""
    switch: bool = False
    """On `auto`, the planner decides it."""


class Policies(dict[str, Policy]):
    """The policy of each field of a pydantic model, by name. Raises `TypeError` if a field has none."""

    def __init__(self, model: type[BaseModel]) -> None:
        for name, field in model.model_fields.items():
            found = [item for item in field.metadata if isinstance(item, Policy)]
            if len(found) != 1:
                raise TypeError(f"{model.__name__}.{name} needs one Policy among its annotations.")
            self[name] = found[0]

    def where(self, test: Callable[[Policy], object]) -> tuple[str, ...]:
        """Return the names of the settings whose policy passes `test`."""
        return tuple(name for name, policy in self.items() if test(policy))

    def with_paths(self, settings: dict[str, Any], change: Callable[[str, PathKind, str], str]) -> dict[str, Any]:
        """Return `settings` with each path, its concepts' too, replaced by `change(name, kind, path)`."""
        changed = dict(settings)
        for name, policy in self.items():
            value = settings.get(name)
            if not policy.path or not value:
                continue
            if isinstance(value, list | tuple):
                changed[name] = [change(name, policy.path, path) for path in value]
            else:
                changed[name] = change(name, policy.path, value)
        if "concepts" in settings:
            changed["concepts"] = [self.with_paths(concept, change) for concept in settings["concepts"]]
        return changed
