"""`caption`, from the kernel's side: choose the photos and the model, plan, and keep what the worker writes."""

from __future__ import annotations

import shutil
import time

from nbtrain import events
from nbtrain.core.errors import StoppedByUser, UserError, listing
from nbtrain.core.files import GIB, nearest_existing
from nbtrain.core.job import Job
from nbtrain.core.text import as_html, counted
from nbtrain.data import decode, model_captions
from nbtrain.data.captions import class_noun
from nbtrain.data.check import list_photos
from nbtrain.data.final_captions import as_named, choose
from nbtrain.data.model_captions import ByDigest, Written
from nbtrain.data.photos import Entry, Findings, Photo
from nbtrain.data.reading import read_picture
from nbtrain.data.sources import PhotoReader
from nbtrain.kernel import process, warm_worker
from nbtrain.models import downloads, helpers
from nbtrain.models.base import HubLocation
from nbtrain.models.helpers import CaptionModel
from nbtrain.planning import captioner, hardware
from nbtrain.runs.output_check import check_output
from nbtrain.tasks import WriteCaptions

_SAVE_EVERY_SECONDS = 20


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
    check_output(job)
    if not job.use_model_captions:
        raise UserError("use_model_captions is off, so the job would not use them. Turn it on, and try again.")
    stored, lacking = model_captions.read(job), _without_captions(job, listener)
    model = None if job.caption_model == "auto" or not lacking else _named(job.caption_model)
    wanted = {
        photo.digest: (photo, class_noun(as_named(job.all_concepts[number - 1], entry)))
        for number, entry, photo in lacking
        if photo.digest not in stored or (model and stored[photo.digest].model != model.name)
    }
    if wanted:
        _write(job, list(wanted.values()), model, stored, listener)
    elif lacking and not model_captions.file_of(job).exists():
        model_captions.save(job, stored)
    captions, concepts = Captions(), job.all_concepts
    for number, entry, photo in lacking:
        if photo.digest in stored:
            name = f"{number}:{entry.file}" if entry.file in captions else entry.file
            captions[name] = choose(job, concepts[number - 1], number, entry, stored[photo.digest]).texts[0]
    return captions


def _named(name: str) -> CaptionModel:
    return helpers.describe_caption_model(helpers.TAGGER if name == "wd" else name)


def _without_captions(job: Job, listener: events.Listener) -> list[tuple[int, Entry, Photo]]:
    """Those with none of the user's, each after its concept's number."""
    reader, found = PhotoReader(job, 64), []
    lacking = [
        (number, concept, entry)
        for number, concept, entries in list_photos(reader, Findings())
        for entry in entries
        if not choose(job, concept, number, entry, None).is_the_users
    ]
    for done, (number, concept, entry) in enumerate(lacking, 1):
        try:
            found.append((number, entry, read_picture(reader, concept.images, entry)[0]))
        except decode.PhotoError as error:
            listener(events.Notice(f"{entry.file} gets no caption: {error}."))
        if len(lacking) >= 50:
            listener(events.Progress(events.Stage.CHECKING_PHOTOS, done, len(lacking)))
    return found


def _write(
    job: Job, photos: list[tuple[Photo, str]], named: CaptionModel | None, stored: ByDigest, listener: events.Listener
) -> None:
    warm_worker.release()
    machine = hardware.probe(job.device)
    model = named or _named(captioner.usual_model(machine, job))
    plan = captioner.plan(model, machine, job, len(photos))
    _require_room(model)
    listener(events.Notice(plan.summary))
    listener(events.Progress(events.Stage.DOWNLOADING))
    request, saved_at = WriteCaptions(plan.setup, job, photos, model.fetch(), model.is_tagger), time.monotonic()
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
    if isinstance(model.place, HubLocation) and not all(
        downloads.cached_file(model.place, file) for file in model.files
    ):
        free = shutil.disk_usage(nearest_existing(downloads.cache_home())).free
        if 2 * model.parameters > free:
            raise UserError(
                f"{model.name} is a download of at least {2 * model.parameters / GIB:.1f} GiB, and {free / GIB:.1f} are"
                f" free at {downloads.cache_home()}. Free some room, or take a smaller caption_model."
            )
