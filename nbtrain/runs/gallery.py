"""The pictures that go to the Hub with a step's weights."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.core.run_folder import PREVIEWS, SAMPLES
from nbtrain.data.captions import has_word, trigger_words
from nbtrain.runs.record import Record

MOST_PICTURES = 8
Gallery = dict[Path, str]
"""Prompts, by file."""


def default_gallery(run: Path, record: Record, step: int) -> Gallery:
    """Sound pictures of the subject at full strength, from as many prompts as possible. Previews if there are none."""
    triggers = trigger_words(Job(**record.job))
    samples, previews = (_sound(run / folder, record, step) for folder in (SAMPLES, PREVIEWS))
    of_subject = {file: text for file, text in samples.items() if any(has_word(text, word) for word in triggers)}
    found = of_subject or (previews or samples if triggers else samples or previews)
    by_prompt = defaultdict(list)
    for file, prompt in found.items():
        by_prompt[prompt].append(file)
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_prompt.values())))
    return {file: found[file] for file in sorted(itertools.islice(in_turn, MOST_PICTURES))}


def chosen_gallery(files: Iterable[str | os.PathLike[str]]) -> Gallery:
    if isinstance(files, str | os.PathLike) or not isinstance(files, Iterable):
        raise UserError("gallery is a list of files, such as run.sample(...).paths, or [] for none.")
    gallery = {}
    for file in getattr(files, "paths", files):
        notes = pictures.notes(Path(file)) if isinstance(file, str | os.PathLike) else {}
        if "prompt" not in notes or "fault" in notes:
            raise UserError(f"{file} is not a sound picture as nbtrain drew it. Choose among the samples and previews.")
        if pictures.PAIR in notes:
            raise UserError(f"{file} shows one of your pairs, and those are never published. Choose among the samples.")
        gallery[Path(file)] = notes["prompt"]
    if len(gallery) > MOST_PICTURES:
        raise UserError(f"A gallery holds up to {MOST_PICTURES} pictures, not {len(gallery)}. Leave some out.")
    return gallery


def _sound(folder: Path, record: Record, step: int) -> Gallery:
    """The newest first. What was made from a source is too like it to go unasked."""
    files = sorted(folder.glob(f"step-{step}-*.png"), key=lambda file: -file.stat().st_mtime)
    noted = ((file, pictures.notes(file)) for file in files if record.holds_noted(*pictures.origin(file)))
    return {
        file: notes["prompt"]
        for file, notes in noted
        if "prompt" in notes
        and notes.keys().isdisjoint(("fault", "further_loras", "source", pictures.PAIR))
        and notes.get("strength", "1") in ("1", "1.0")
    }
