"""What reading a job's photos gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from nbtrain.core.findings import Findings
from nbtrain.data.captions.triggers import folder_trigger
from nbtrain.data.images.buckets import Box, Size
from nbtrain.data.images.degrading import Degradation
from nbtrain.settings.job import Concept

STRAY_SOURCE = "stray_source"


@dataclass(frozen=True, slots=True)
class Entry:
    """A picture that a source lists, not yet decoded."""

    file: str
    captions: tuple[str, ...] = ()
    """Those that its own files give it."""
    repeats: int = 1
    name: str = ""
    """The words of its kohya folder, where the job has no prompt for it."""
    mask: str | None = None
    """A file of the same source."""
    is_class_image: bool = False
    before: tuple[str, str] | None = None
    """The place and the name of its source picture. The place is empty if it is the entry's own."""

    @property
    def caption(self) -> str:
        """One on each line."""
        return "\n".join(self.captions) or self.name

    @property
    def trigger(self) -> str | None:
        """The made-up word in its kohya folder's name, if there is one."""
        return folder_trigger(self.name)


@dataclass(frozen=True, slots=True)
class Companion:
    """A picture of a photo's shape, at any scale, that shares its crop and its flip."""

    source: str
    file: str
    digest: str


@dataclass(frozen=True, slots=True)
class Photo:
    """A picture that decodes, with its final caption."""

    source: str
    file: str
    caption: str
    digest: str
    """Of the file's bytes."""
    size: Size
    """Of `box`, if it has one."""
    bucket: Size
    repeats: int = 1
    class_prompt: str | None = None
    mask: Companion | None = None
    """Its brightness weighs the loss at each place."""
    source_picture: Companion | None = None
    """What the model is given to make the photo from."""
    other_captions: tuple[str, ...] = ()
    """Draws choose among these and `caption`."""
    trigger: str | None = None
    written_by: str | None = None
    """The model that wrote its caption."""
    box: Box | None = None
    """The part of it that is used."""
    has_auto_mask: bool = False
    """Its `mask` is a model's, and None until that has been found."""
    degradation: Degradation | None = None
    """How its source is made from it."""
    marked_captions: tuple[str, ...] = ()
    """`captions` with kohya's ||| and ;;;, if they have any, which tell how their tags may be shuffled."""

    @property
    def is_paired(self) -> bool:
        return bool(self.source_picture or self.degradation)

    @property
    def captions(self) -> tuple[str, ...]:
        return self.caption, *self.other_captions


def warn_of_stray_source(file: str, findings: Findings) -> None:
    findings.warn(STRAY_SOURCE, file, "is a source that fits no one picture by its name")


class Source(Protocol):
    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        """Each picture with its own captions, in an order that is the same on every system."""

    def read(self, file: str) -> bytes:
        """A picture's bytes. Raises OSError."""
