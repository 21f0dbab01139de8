"""Work out the settings of a job with pairs that follow from its folders and its base model."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.data.images import decode
from nbtrain.data.layouts import pair_names, roles
from nbtrain.data.layouts.folders import FileSource
from nbtrain.data.layouts.pair_tables import listed_pairs
from nbtrain.data.layouts.trees import Tree
from nbtrain.data.sources import open_source
from nbtrain.models.base import Base
from nbtrain.runs.record import Record
from nbtrain.settings.field_types import as_list
from nbtrain.settings.job import Job, source_word


def with_found_sources(job: Job, begun: Record | None, findings: Findings) -> Job:
    """Return the job with the folder that its `sources` stands for. `begun` is the run that it continues."""
    if job.degrade or job.sources == "off" or not os.path.isabs(job.images or ""):
        return job
    if job.further_sources:
        return job.replace(sources=_with_found_folders(job, begun))
    earlier = ""
    if begun:
        earlier = next(iter(as_list(begun.job.get("sources"))), "")
    if not job.first_source:
        if begun and "sources" not in begun.given:  # a run stays what it began as
            return job.replace(sources=earlier or "off")
        return job
    if os.path.isabs(job.first_source) or _holds_sources(job):
        return job
    beside = _sources_beside(Path(job.images or ""), job.source_word)
    if beside:
        findings.note("sources_found", "", f"The sources are taken from {beside}.", "sources")
        return job.replace(sources=beside)
    # On a fresh machine the folder is gone, and the run has a copy of it.
    if os.path.isabs(earlier) and job.source_word in (None, Path(earlier).name.lower()):
        return job.replace(sources=earlier)
    return job


def with_method_for(job: Job, base: Base, findings: Findings) -> Job:
    """Return the job with the method that its base calls for. Raises `UserError` if the two do not go together."""
    if base.has_source_channels and not job.objective.takes_source:
        message = (
            f"{job.model} is an image-to-image model, which learns from pairs. Set sources or degrade, or choose a"
            " text-to-image model."
        )
        raise UserError.about("model", message)
    if not base.is_widened or not job.training_method.has_frozen_base:
        return job
    reason = f"{job.model} gets new input channels for the source, which a LoRA cannot hold"
    fix = "or choose a base that edits already: an InstructPix2Pix model, flux2-klein or qwen-image-2.1"
    if "method" in job.model_fields_set:
        raise UserError.about("method", f'method: {reason}. Use method = "full", {fix}.')
    try:
        full_job = job.replace(method="full")
    except UserError as error:
        message = f"{reason}, so it is trained whole. Leave out what only a LoRA has, {fix}: {error}"
        raise UserError.about("method", message) from None
    findings.note("trained_whole", "", f"{reason}, so the whole model is trained.", "method")
    return full_job


def _with_found_folders(job: Job, begun: Record | None) -> list[str]:
    """Return several sources, with each word that names a folder beside `images` as that folder."""
    images = Path(job.images or "")
    earlier_folders = {}
    if begun:  # on a fresh machine they are gone, and the run has a copy of each
        places = filter(os.path.isabs, as_list(begun.job.get("sources")))
        earlier_folders = {Path(place).name.lower(): place for place in places}
    found = []
    for source in as_list(job.sources):
        word = source_word(source)
        if word and not (images / source).is_dir():
            source = str(_sources_beside(images, word) or earlier_folders.get(word, source))
        found.append(source)
    return found


def _holds_sources(job: Job) -> bool:
    """Return whether the sources lie inside `images`, so that no folder beside it has to be found."""
    tree = _open_tree(job)
    if tree is None:
        return os.path.exists(str(job.images))
    pictures = [name for name in roles.in_order(tree) if os.path.splitext(name)[1].lower() in decode.SUFFIXES]
    return bool(pair_names.sources_among(pictures, job.source_word) or listed_pairs(tree, tree.names, pictures, job))


def _open_tree(job: Job) -> Tree | None:
    """Return the files in `images`, or None for a data set or a place that cannot be read."""
    if str(job.images).endswith(".parquet"):
        return None
    with suppress(UserError, OSError):
        source = open_source(str(job.images), job)
        if isinstance(source, FileSource):
            return source.tree
    return None


def _sources_beside(images: Path, word: str | None) -> Path | None:
    """Return the folder or zip beside `images` that has the name `word`, or without one, that of its sources."""
    if not os.path.exists(images):
        return None
    try:
        folders = [path.name for path in images.parent.iterdir() if path.is_dir() or path.suffix == ".zip"]
    except OSError:
        return None
    if word:
        name = next((name for name in folders if name.lower() == word), None)
    else:
        name = pair_names.source_folder(images.name, folders)
    return images.with_name(name) if name else None
