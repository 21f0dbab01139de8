"""Caption photos one by one, and report each caption as soon as it is done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from nbtrain import events
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.tasks import Channel, Stopped, WriteCaptions
from nbtrain.worker.preparing.describer import Describer
from nbtrain.worker.preparing.tagger import Tagger
from nbtrain.worker.processes import Processes

Item = TypeVar("Item")


def write_captions(request: WriteCaptions, channel: Channel) -> None:
    """Answer a `WriteCaptions` request."""
    channel.emit(events.Progress(Stage.LOADING))
    setup = request.setup
    reader = PhotoReader(request.job, request.setup.resolution)
    model: Tagger | Describer
    if request.is_tagger:
        model = Tagger(request.model)
    else:
        model = Describer(request.model, Processes(setup).device, setup.precision)
    for photo, noun in with_progress(request.photos, Stage.CAPTIONING, channel):
        if text := model.describe(reader.decoded(photo).image, noun):
            channel.emit(events.Captioned(photo.file, photo.digest, text))
        else:
            channel.emit(events.Notice(f"The model says nothing about {photo.file}, so it gets no caption."))


def with_progress(items: Sequence[Item], stage: Stage, channel: Channel) -> Iterator[Item]:
    """Yield the items and report progress. Raise `Stopped` if the user asks to stop."""
    for done, item in enumerate(items):
        channel.emit(events.Progress(stage, done, len(items)))
        if channel.stop_requested():
            raise Stopped
        yield item
    channel.emit(events.Progress(stage, len(items), len(items)))
