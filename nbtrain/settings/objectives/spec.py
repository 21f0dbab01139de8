"""Define `ObjectiveSpec`: all that follows from what a job teaches, before any model is loaded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from nbtrain.core.default_sources import Default
from nbtrain.core.families.spec import FamilySpec

Settings = Mapping[str, Any]


class ObjectiveSpec(Protocol):
    """The capabilities, defaults and rules of one objective. Code asks for these, and never for the name."""

    name: str
    """Its key in the catalog of judges."""
    noun: str
    """What one training example is called in messages."""
    has_subject: bool
    """The photos show one thing that the captions name, so trigger words, folder names and subject masks apply."""
    takes_source: bool
    """The model is given a source picture beside the prompt, in training and in sampling."""
    has_right_answers: bool
    """Each example has one right result, so previews and scores compare with it, on examples that are held out."""
    hub_task: str
    """The task that the Hub files the model under."""

    def is_chosen(self, settings: Settings) -> bool:
        """Return whether these settings ask for this objective. Their types may not have been validated yet."""

    def defaults(self, settings: Settings, family: FamilySpec | None, is_practice: bool) -> dict[str, Default]:
        """Return the defaults that overrule those of the method, the recipe and the family."""

    def conflicts(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """Yield each setting that does not go with this objective, with a message."""

    def optimizer(self, usual: str, is_practice: bool) -> str:
        """Return the optimizer that `auto` starts from, where the method's is `usual`."""

    def instruction(self, settings: Settings) -> str | None:
        """Return the prompt for a job that gives none, or None if there is no general one."""

    def held_out_count(self, wanted: int | None, examples: int) -> int:
        """Return how many of the examples to keep out of training. `wanted` is the job's `held_out`."""

    def form_kind(self, settings: Settings) -> str | None:
        """Return the form's answer to "What to teach", or None if the prompt decides it."""

    def card_text(self, settings: Settings, resolution: int) -> str | None:
        """Return a paragraph for the model card on how to use the result, or None if it needs none."""
