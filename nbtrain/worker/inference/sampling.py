"""Generate samples from an exported file, and save them with their settings."""

from __future__ import annotations

from nbtrain import events
from nbtrain.core.files import digest
from nbtrain.core.pictures import save_new
from nbtrain.data.sources import content_digest
from nbtrain.settings.private import without_folders
from nbtrain.tasks import Channel, Sample
from nbtrain.worker.inference.pipeline import opened, sampler_of


def sample(request: Sample, channel: Channel) -> None:
    """Answer a `Sample` request."""
    order = request.order
    paths = []
    with opened(request, channel) as pipeline:
        pipeline.use(request.loras)
        results = pipeline.generate(order)
    settings = order.model_dump(exclude={"count", "seed"}, exclude_none=True)
    if order.source:
        settings["source"] = content_digest(order.source.tobytes())
    if order.references:
        settings["references"] = " ".join(content_digest(picture.tobytes()) for picture in order.references)
    if order.image:
        settings["image"] = content_digest(order.image.tobytes())
    if order.further_loras:
        settings["further_loras"] = without_folders(order.further_loras)
    for seed, result in enumerate(results, order.seed):
        file = request.folder / f"{request.name}-{digest(settings)[:6]}-seed-{seed}.png"
        notes = result.notes(order.prompt, seed, sampler_of(order)) | settings
        if order.step:
            notes["leg"] = request.segment_id
        paths.append(str(save_new(result.image, file, notes)))
        if result.fault:
            channel.emit(events.Notice(f"The picture with seed {seed} is {result.fault}."))
    channel.emit(events.Sampled(paths, pipeline.held_gib()))
