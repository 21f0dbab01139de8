"""Define the types that describe a job's pictures: an `Entry` once listed, and a `Photo` once decoded."""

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
    """A picture that a `Source` lists, not yet decoded."""

    file: str
    captions: tuple[str, ...] = ()
    """The captions from its sidecar files or its rows in a table."""
    repeats: int = 1
    name: str = ""
    """The words of its kohya folder, where the job has no prompt for it."""
    mask: str | None = None
    """The name of its mask file, in the same folder or zip."""
    is_class_image: bool = False
    before: tuple[str, str] | None = None
    """For a pair, the location and the name of its source picture. The location is empty if it is the entry's own."""
    references: tuple[tuple[str, str] | None, ...] = ()
    """The same for each further source. None stands for one that is missing."""

    @property
    def caption(self) -> str:
        """Return its captions, one on each line, or else the words of its kohya folder."""
        return "\n".join(self.captions) or self.name

    @property
    def trigger(self) -> str | None:
        """Return the made-up word in its kohya folder's name, if there is one."""
        return folder_trigger(self.name)


@dataclass(frozen=True, slots=True)
class Companion:
    """A photo's mask or source picture. It has the photo's shape, at any scale, and shares its crop and its flip."""

    source: str
    file: str
    digest: str


@dataclass(frozen=True, slots=True)
class Reference:
    """A further source of a pair. It keeps a shape of its own, and is seen at the size `bucket`."""

    picture: Companion
    bucket: Size


@dataclass(frozen=True, slots=True)
class Photo:
    """A picture that decodes, with its final caption."""

    source: str
    """The folder, zip or data set that holds it."""
    file: str
    caption: str
    digest: str
    """The hash of the file's bytes."""
    size: Size
    """Its upright width and height, or those of `box` if it has one."""
    bucket: Size
    """The width and height that it is trained at."""
    repeats: int = 1
    class_prompt: str | None = None
    mask: Companion | None = None
    """The picture whose brightness weighs the loss at each pixel."""
    source_picture: Companion | None = None
    """For a pair, the picture that the model learns to turn into this one."""
    other_captions: tuple[str, ...] = ()
    """Each time the photo is trained on, it gets one of these or `caption`."""
    trigger: str | None = None
    written_by: str | None = None
    """The model that wrote its caption."""
    box: Box | None = None
    """The part of it that is used."""
    has_auto_mask: bool = False
    """Whether a model finds its `mask`, which is None until that has been done."""
    degradation: Degradation | None = None
    """How its source is made from it."""
    marked_captions: tuple[str, ...] = ()
    """`captions` with kohya's ||| and ;;;, if they have any, which tell how their tags may be shuffled."""
    references: tuple[Reference, ...] = ()
    """The pair's further sources."""
    has_uneven_source: bool = False
    """Whether its first source has another shape, and so is cropped to its centre."""

    @property
    def shapes(self) -> tuple[Size, ...]:
        """Return the sizes of the picture and of its further sources. Only photos with the same share a pass."""
        return self.bucket, *(reference.bucket for reference in self.references)

    @property
    def source_pictures(self) -> list[Companion]:
        """Return the files of all its sources, in order."""
        if self.source_picture is None:
            return []
        return [self.source_picture, *(reference.picture for reference in self.references)]

    @property
    def pixels_key(self) -> list[object]:
        """Return all that decides the pixels of its sources, wherever their files are."""
        digests = [picture.digest for picture in self.source_pictures]
        return [self.digest, self.shapes, self.box, self.degradation, digests]

    @property
    def is_paired(self) -> bool:
        """Return whether it has a source, either as a file or made by degrading it."""
        return bool(self.source_picture or self.degradation)

    @property
    def captions(self) -> tuple[str, ...]:
        """Return all its captions."""
        return self.caption, *self.other_captions


def warn_of_stray_source(file: str, findings: Findings) -> None:
    """Add the warning for a source picture that has no target."""
    findings.warn(STRAY_SOURCE, file, "is a source that fits no one picture by its name")


class Source(Protocol):
    """A folder, a zip or a data set that pictures are read from. It is not the source picture of a pair."""

    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        """Yield each picture with its own captions, in an order that is the same on every system."""

    def read(self, file: str) -> bytes:
        """Return a picture's bytes. Raises `OSError`."""
