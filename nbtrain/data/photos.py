"""What reading a job's photos gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from nbtrain.data.buckets import Size


@dataclass(frozen=True, slots=True)
class Entry:
    """A picture that a source lists, not yet decoded."""

    file: str
    caption: str = ""
    repeats: int = 1
    trigger: str | None = None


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
    bucket: Size
    repeats: int = 1
    class_prompt: str | None = None
    mask: Companion | None = None
    """Its brightness weighs the loss at each place."""
    source_picture: Companion | None = None
    """What the model is given to make the photo from."""


@dataclass
class Findings:
    """Everything worth saying about a job's files, each as (file, remark)."""

    errors: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)


class Source(Protocol):
    def entries(self, findings: Findings, prompt: str | None) -> Iterator[Entry]:
        """Each picture with its own caption, if it has one, in an order that is the same on every system."""

    def read(self, file: str) -> bytes:
        """A picture's bytes. Raises OSError."""
