"""Define `SourcedText`, for a family whose text encoder sees a pair's sources beside its caption."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image

from nbtrain.core.prompt_weights import Text


@dataclass(frozen=True)
class SourcedText:
    """A caption with its sources. The pictures are read only if it has to be encoded."""

    caption: str
    sources_key: str
    """A hash of all that decides the sources' pixels."""
    read_sources: Callable[[], list[Image.Image]] = field(compare=False, repr=False)


EncoderInput = Text | SourcedText
"""All that a text encoder can be given."""
