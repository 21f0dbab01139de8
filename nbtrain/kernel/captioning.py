"""Carry out `caption`: choose the photos and the model, and store the captions that the worker writes."""

from __future__ import annotations

import shutil
import time

from nbtrain import events
from nbtrain.core.errors import StoppedByUser, UserError, listing
from nbtrain.core.files import GIB, nearest_existing
from nbtrain.core.findings import Level, at_level, summarise
from nbtrain.core.text import as_html, counted
from nbtrain.data.captions import model_captions
from nbtrain.data.captions.model_captions import ByDigest, Written
from nbtrain.data.captions.triggers import class_noun
from nbtrain.data.final_captions import as_named
from nbtrain.data.photos import Photo
from nbtrain.data.training_set import Item
from nbtrain.kernel import process, warm_worker
from nbtrain.kernel.progress import photo_counter
from nbtrain.models import downloads, helpers
from nbtrain.models.base import HubLocation
from nbtrain.models.helpers import CaptionModel
from nbtrain.planning import captioner, hardware
from nbtrain.resolving.resolved import Resolved
from nbtrain.resolving.resolver import Resolver
from nbtrain.settings.job import Job
from nbtrain.tasks import WriteCaptions

_SAVE_EVERY_SECONDS = 20
_HARMLESS_ERRORS = ("no_caption", "no_prompt", "no_masks", "unusable_picture", model_captions.OF_ANOTHER_RUN)


class Captions(dict[str, str]):
    """The captions that a model wrote, by file, as they are trained."""

    def __repr__(self) -> str:
        if not self:
            return "Every photo has a caption of its own, so none was written."
        lines = [f"{file}: {text}" for file, text in self.items()]
        return listing(f"{counted(len(self), 'photo')} with a model-written caption:", lines, most=48)

    def _repr_html_(self) -> str:
        return f'<div style="white-space:pre-wrap">{as_html(repr(self))}</div>'


def caption(job: Job, listener: events.Listener) -> Captions:
    """Have a model describe the photos that have no caption of the user's, and return their final captions."""
    if job.use_model_captions is False:
        raise UserError("use_model_captions is off, so the job would not use them. Turn it on, and try again.")
    resolver = Resolver(photo_counter(listener))
    resolved = resolver.resolve(job)
    lacking = _without_captions(resolved, listener)
    stored = model_captions.read(resolved.job)
    model = None
    if lacking and job.caption_model != "auto":
        model = _describe_model(job.caption_model)
    wanted = {}
    for item in lacking:
        assert item.photo
        written = stored.get(item.photo.digest)
        if not written or (model and written.model != model.name):
            noun = class_noun(as_named(item.scanned.concept, item.scanned.entry))
            wanted[item.photo.digest] = (item.photo, noun)
    if wanted:
        _write(resolved.job, list(wanted.values()), model, stored, listener)
    elif lacking and not model_captions.file_of(job).exists():
        model_captions.save(job, stored)
    resolver.look_again()
    items = resolver.resolve(job).data.items
    return Captions({item.name: item.chosen.texts[0] for item in items if item.chosen.origin == "model"})


def _describe_model(name: str) -> CaptionModel:
    if name == "wd":
        name = helpers.TAGGER
    return helpers.describe_caption_model(name)


def _without_captions(resolved: Resolved, listener: events.Listener) -> list[Item]:
    """Return the photos that have no caption of the user's. Raises `UserError` for a fault of another kind."""
    errors = [error for error in resolved.errors if error.code not in _HARMLESS_ERRORS]
    if errors:
        raise UserError("\n".join(summarise(errors)), errors)
    lacking = [item for item in resolved.data.items if item.chosen.origin != "user"]
    for item in lacking:
        for finding in at_level(item.scanned.picture.findings, Level.ERROR):
            listener(events.Notice(f"{item.name} gets no caption: {finding.message}."))
    return [item for item in lacking if item.photo]


def _write(
    job: Job, photos: list[tuple[Photo, str]], named: CaptionModel | None, stored: ByDigest, listener: events.Listener
) -> None:
    """Have a worker caption the photos, each with its class noun, and add the results to `stored` and to the disk."""
    warm_worker.release()
    machine = hardware.probe(job.device)
    model = named or _describe_model(captioner.usual_model(machine, job))
    plan = captioner.plan(model, machine, job, len(photos))
    _require_room(model)
    listener(events.Notice(plan.summary))
    listener(events.Progress(events.Stage.DOWNLOADING))
    request = WriteCaptions(plan.setup, job, photos, model.fetch(), model.is_tagger)
    saved_at = time.monotonic()
    before = dict(stored)

    def keep(event: events.Event) -> None:
        nonlocal saved_at
        if isinstance(event, events.Captioned):
            stored[event.digest] = Written(event.file, model.name, event.text, model.is_tagger)
            if time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                model_captions.save(job, stored)
                saved_at = time.monotonic()
        listener(event)

    try:
        process.run_alone(request, keep)
    except StoppedByUser:
        raise StoppedByUser("Stopped. The captions so far are kept; run it again for the rest.") from None
    finally:
        if stored != before:
            model_captions.save(job, stored)


def _require_room(model: CaptionModel) -> None:
    """Raise `UserError` if the model has to be downloaded, and the disk has no room for it."""
    if not isinstance(model.place, HubLocation):
        return
    if all(downloads.cached_file(model.place, file) for file in model.files):
        return
    needed = 2 * model.parameters  # bytes, in half precision
    free = shutil.disk_usage(nearest_existing(downloads.cache_home())).free
    if needed > free:
        raise UserError(
            f"{model.name} is a download of at least {needed / GIB:.1f} GiB, and {free / GIB:.1f} are"
            f" free at {downloads.cache_home()}. Free some room, or take a smaller caption_model."
        )
