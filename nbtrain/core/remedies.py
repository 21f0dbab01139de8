"""The sentences that tell the user how to fix an error. A widget can replace them with ones that name its buttons."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum


class Remedy(Enum):
    """A way to fix an error. Each value is the sentence for users of Python and of the command."""

    PUSH_PUBLICLY = "Push with public=True (--public), or choose another name."
    OVERWRITE = "Choose another name, or have them replaced with overwrite=True (--overwrite)."
    SEE_GALLERY = "Look at the gallery again, with dry_run=True (--dry-run), and then push."
    TRAIN_FIRST = "Train it first; until then only base=True can be sampled."
    GIVE_SOURCE = 'Give the picture to start from: source="before.png", or --source before.png.'
    GIVE_PROMPTS = 'Say what to draw: prompts=["a photo of ..."].'
    COMPARE_INSTEAD = "Use run.compare()."
    SCORE_ALL = "To rate all, pass thorough=True (--thorough)."
    FULL_STRENGTH = "Leave it out."
    NAME_MODEL = "Say where it is, with nbtrain.Run(run, model=...) or --model."
    LIFT_MEMORY_LIMIT = 'To lift it, use nbtrain.Run(run, memory_limit="auto"), or --memory-limit auto.'

    def __str__(self) -> str:
        wordings = _wordings.get() or {}
        return wordings.get(self, self.value)


_wordings: ContextVar[Mapping[Remedy, str] | None] = ContextVar("wordings", default=None)


@contextmanager
def worded(wordings: Mapping[Remedy, str]) -> Iterator[None]:
    """Have the messages that are made inside this block use these wordings."""
    before = _wordings.set(wordings)
    try:
        yield
    finally:
        _wordings.reset(before)
