"""Which of a run's pictures may be published, and which of them a push takes by default."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.run_folder import PREVIEWS, SAMPLES
from nbtrain.data.captions.subject_prompts import subject_prompts
from nbtrain.data.captions.triggers import has_word
from nbtrain.runs import past
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job

MOST_PICTURES = 8
Gallery = dict[Path, str]
"""Prompts, by file."""
_THUMBNAIL_SIDE = 256


def typed_prompts(job: Job) -> set[str]:
    """Return the prompts that the user wrote in the job. Any other prompt of a preview came from a caption."""
    prompts = {concept.prompt for concept in job.all_concepts if concept.prompt}
    return {*prompts, *subject_prompts(job), *job.preview_prompts}


def default_gallery(run: Path, record: Record, step: int) -> Gallery:
    """Return samples of the subject at full strength, from as many prompts as possible, or else the previews."""
    job = Job(**record.job)
    typed = typed_prompts(job)
    triggers = record.trigger_words
    previews = {file: text for file, text in _plain_pictures(run / PREVIEWS, record, step).items() if text in typed}
    samples = {
        file: text
        for file, text in _plain_pictures(run / SAMPLES, record, step).items()
        if text in typed or not _is_caption(text, record)
    }
    of_subject = {file: text for file, text in samples.items() if any(has_word(text, word) for word in triggers)}
    if of_subject:
        found = of_subject
    elif triggers:
        found = previews or samples
    else:
        found = samples or previews

    by_prompt = defaultdict(list)
    for file, prompt in found.items():
        by_prompt[prompt].append(file)
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_prompt.values())))
    return {file: found[file] for file in sorted(itertools.islice(in_turn, MOST_PICTURES))}


def chosen_gallery(files: Iterable[str | os.PathLike[str]]) -> Gallery:
    """Return the gallery of the files that the user named. Raise `UserError` for one that cannot be published."""
    if isinstance(files, str | os.PathLike) or not isinstance(files, Iterable):
        raise UserError("gallery is a list of files, such as run.sample(...).paths, or [] for none.")
    gallery = {}
    for file in getattr(files, "paths", files):
        notes = pictures.notes(Path(file)) if isinstance(file, str | os.PathLike) else {}
        if pictures.PAIR in notes:
            raise UserError(f"{file} shows one of your pairs, and those are never published. Choose among the samples.")
        if "seed" not in notes or "fault" in notes:
            raise UserError(f"{file} is not a sound picture as nbtrain drew it. Choose among the samples and previews.")
        if "prompt" not in notes:
            raise _drawn_from_a_caption(file)
        gallery[Path(file).absolute()] = notes["prompt"]
    require_room(gallery)
    return gallery


def require_room(gallery: Gallery) -> None:
    """Raise `UserError` if the gallery has too many pictures."""
    if len(gallery) > MOST_PICTURES:
        raise UserError(f"A gallery holds up to {MOST_PICTURES} pictures, not {len(gallery)}. Leave some out.")


def require_typed_prompts(gallery: Gallery, typed: set[str]) -> None:
    """Raise `UserError` if the gallery has a preview whose prompt is not among `typed`."""
    for file, prompt in gallery.items():
        is_sample = file.parent.name == SAMPLES or "strength" in pictures.notes(file)
        if not is_sample and prompt not in typed:
            raise _drawn_from_a_caption(file)


def publishable_previews(run: Path, record: Record) -> list[Path]:
    """Return the run's previews that show no pair and no fault, and whose prompt the user typed."""
    typed = typed_prompts(Job(**record.job))
    files = []
    for file in past.previews(run, record):
        notes = pictures.notes(file)
        if notes.get("prompt") in typed and _is_plain(notes):
            files.append(file)
    return files


def thumbnail(run: Path, record: Record, step: int) -> str:
    """Return the latest preview up to `step` that may be published, as a data URL. Empty if there is none."""
    usable = [file for file in publishable_previews(run, record) if pictures.origin(file)[1] <= step]
    if not usable:
        return ""
    return as_thumbnail(max(usable, key=lambda file: pictures.origin(file)[1]))


def as_thumbnail(file: Path) -> str:
    """Return a picture as a LoRA's metadata holds it."""
    return pictures.thumbnail_url(pictures.load(file), _THUMBNAIL_SIDE)


def _drawn_from_a_caption(file: str | os.PathLike[str]) -> UserError:
    return UserError(
        f"{file} is a preview that was not drawn from the job's prompt or preview_prompts. It may show a caption, so it"
        " is never published. Draw a sample with a prompt of your own."
    )


def _is_caption(prompt: str, record: Record) -> bool:
    """Return whether each of the prompt's parts between commas is a part of some caption."""
    parts = [part.strip() for part in prompt.split(",") if part.strip()]
    return bool(parts) and all(part in record.tags for part in parts)


def _plain_pictures(folder: Path, record: Record, step: int) -> Gallery:
    """Return the folder's pictures of that step which show the weights alone, newest first."""
    gallery = {}
    for file in sorted(folder.glob(f"step-{step}-*.png"), key=lambda file: -file.stat().st_mtime):
        if not record.holds_noted(*pictures.origin(file)):
            continue
        notes = pictures.notes(file)
        if "prompt" in notes and _is_plain(notes):
            gallery[file] = notes["prompt"]
    return gallery


def _is_plain(notes: dict[str, str]) -> bool:
    # What was made from a source is too like it to go unasked.
    if notes.keys() & {"fault", "further_loras", "source", pictures.PAIR}:
        return False
    return notes.get("strength", "1") in ("1", "1.0")
