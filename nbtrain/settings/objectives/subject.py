"""The objective that teaches a subject or a style from captioned photos."""

from __future__ import annotations

from collections.abc import Iterator

from nbtrain.core.default_sources import Default
from nbtrain.core.families.spec import FamilySpec
from nbtrain.settings.objectives.spec import Settings


class SubjectSpec:
    """The usual objective. The defaults of the methods and families are written for it, so it changes none."""

    name = "subject"
    noun = "photo"
    has_subject = True
    takes_source = False
    has_right_answers = False
    hub_task = "text-to-image"

    def is_chosen(self, settings: Settings) -> bool:
        """Return True, since it needs no setting."""
        return True

    def defaults(self, settings: Settings, family: FamilySpec | None, is_practice: bool) -> dict[str, Default]:
        """Return no defaults."""
        return {}

    def conflicts(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """Yield no conflicts."""
        yield from ()

    def optimizer(self, usual: str, is_practice: bool) -> str:
        """Return the method's optimizer."""
        return usual

    def instruction(self, settings: Settings) -> str | None:
        """Return None, since only the user can name the subject."""
        return None

    def held_out_count(self, wanted: int | None, examples: int) -> int:
        """Return 0, since a subject has too few photos to spare one."""
        return 0

    def form_kind(self, settings: Settings) -> str | None:
        """Return None, since the prompt tells a subject from a style."""
        return None

    def card_text(self, settings: Settings, resolution: int) -> str | None:
        """Return None, since the card's trigger words say how to use it."""
        return None
