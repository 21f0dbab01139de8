"""Gather what a Civitai kit needs from a run: its pictures, which may have to be drawn first, and its base model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.data.captions.subject_prompts import subject_prompts
from nbtrain.events import Listener, Notice
from nbtrain.kernel.sampling.run_sampler import RunSampler
from nbtrain.publishing import gallery as galleries
from nbtrain.publishing.gallery import Gallery
from nbtrain.publishing.gallery_choice import GalleryChoice, Selection
from nbtrain.publishing.kit import Kit, KitWriter, require_own_pictures
from nbtrain.publishing.listing import Listing
from nbtrain.runs.history import History
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job


def export_kit(
    history: History,
    weights: Entry,
    listing: Listing,
    gallery: Gallery | None,
    sampler: RunSampler,
    draw: Callable[[str], object],
    listener: Listener,
) -> Kit:
    """Write the kit of one step. `draw` samples a prompt with that step, for a run that has no pictures to show."""
    run = history.folders[0]
    record = history.record_at(weights.step)
    current_job = Job(**history.require_record().job)
    selection = Selection(gallery or {}, {})
    if gallery is None:
        selection = _default_selection(run, record, weights.step, draw, listener)
    typed = galleries.typed_prompts(Job(**record.job)) | galleries.typed_prompts(current_job)
    galleries.require_typed_prompts(selection.gallery, typed)
    galleries.require_own_base(selection.gallery, record)
    require_own_pictures(selection.gallery, weights, record)

    if gallery is not None:
        _remember(gallery, run, record, weights.step)

    model_file = None
    if selection.gallery:
        model_file = _model_file(record, sampler, listener)
    elif gallery is None and not selection.left_out:
        listener(Notice("The folder has no pictures. Draw some samples, and export again.", code="no_pictures"))
    writer = KitWriter(run, record, weights, listing, selection.gallery, current_job.tags_in_file, model_file)
    return writer.write(selection.left_out, lambda text: listener(Notice(text, code="kit_was_changed")))


def _remember(gallery: Gallery, run: Path, record: Record, step: int) -> None:
    """Untick the pictures that the user has left out of `gallery`, so that they stay out, and tick those in it."""
    choice = GalleryChoice.load(run)
    for file in galleries.default_gallery(run, record, step):
        choice.set_ticked(file, False)
    for file in gallery:
        choice.set_ticked(file, True)
    choice.save()


def _default_selection(
    run: Path, record: Record, step: int, draw: Callable[[str], object], listener: Listener
) -> Selection:
    """Return the pictures that a push would take by default, without those that the user has unticked."""
    job = Job(**record.job)
    prompts = subject_prompts(job)
    if not galleries.default_gallery(run, record, step) and prompts and not job.objective.takes_source:
        try:
            draw(prompts[0])
        except UserError as error:  # the LoRA is worth exporting on a machine that cannot draw
            listener(Notice(f"No samples could be drawn. {error}", code=error.code))
    unticked = GalleryChoice.load(run).unticked
    selection = Selection({}, {})
    for file, prompt in galleries.default_gallery(run, record, step).items():
        if pictures.pixel_hash(file) in unticked:
            selection.left_out[file] = prompt
        else:
            selection.gallery[file] = prompt
    return selection


def _model_file(record: Record, sampler: RunSampler, listener: Listener) -> Path | None:
    """Return the base model's single file, by whose hash Civitai knows it."""
    if not record.base.file:
        return None
    try:
        sampler.require_own_base()
    except UserError as error:
        listener(Notice(f"The pictures name their base model without its hash. {error}", code=error.code))
        return None
    return sampler.base.single_file
