"""The settings of a job with pairs that follow from its folders and its base model."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.data import decode, pair_names, roles
from nbtrain.data.folders import FileSource
from nbtrain.data.pair_tables import listed_pairs
from nbtrain.data.sources import open_source
from nbtrain.data.trees import Tree
from nbtrain.models.base import Base
from nbtrain.models.describe import describe
from nbtrain.runs.placing import Say
from nbtrain.runs.record import Record


def with_found_sources(job: Job, begun: Record | None, say: Say = lambda text: None) -> Job:
    """`job` has absolute paths. `begun` is its run's record, if that has a checkpoint."""
    if job.degrade or job.sources == "off" or not os.path.isabs(job.images or ""):
        return job
    images, earlier = Path(job.images or ""), str(begun.job.get("sources") or "") if begun else ""
    if not job.sources:
        if begun:  # a run stays what it began as
            return job if "sources" in begun.given or not earlier else job.replace(sources=earlier)
        return _if_plainly_paired(job, say)
    if os.path.isabs(job.sources) or _holds_sources(job):
        return job
    if beside := _beside(images, job.source_word):
        say(f"The sources are taken from {beside}.")
        return job.replace(sources=beside)
    # On a fresh machine the folder is gone, and the run has a copy of it.
    is_gone = os.path.isabs(earlier) and (not job.source_word or Path(earlier).name.lower() == job.source_word)
    return job.replace(sources=earlier) if is_gone else job


def for_base(job: Job, base: Base) -> Job:
    """With the method that the base calls for. Raises `UserError` if the two do not go together."""
    if base.has_source_channels and not job.has_pairs:
        raise UserError(
            f"{job.model} is an image-to-image model, which learns from pairs. Set sources or degrade, or choose a"
            " text-to-image model."
        )
    if not base.is_widened or not job.training_method.has_frozen_base:
        return job
    reason = f"{job.model} gets new input channels for the source, which a LoRA cannot hold"
    fix = "or choose a base that edits already: an InstructPix2Pix model, or flux2-klein"
    if "method" in job.model_fields_set:
        raise UserError(f'method: {reason}. Use method = "full", {fix}.')
    try:
        return job.replace(method="full")
    except UserError as error:
        raise UserError(f"{reason}, so it is trained whole. Leave out what only a LoRA has, {fix}: {error}") from None


def _if_plainly_paired(job: Job, say: Say) -> Job:
    """Unless the job has settings that pairs rule out. `check` then says what it saw."""
    if not job.preserves_prior and (pair := _plain_pair(job)):
        with suppress(UserError):
            paired = job.replace(sources="auto")
            for_base(paired, describe(paired))
            say(
                f"The pictures come in pairs, so the job learns to turn {pair[0]} into {pair[1]}, and so on."
                ' sources = "off" trains on them all as photos.'
            )
            return paired
    return job


def _holds_sources(job: Job) -> bool:
    if not (tree := _tree(job)):
        return os.path.exists(str(job.images))
    pictures = _pictures(tree)
    return bool(pair_names.sources_among(pictures, job.source_word) or listed_pairs(tree, tree.names, pictures, job))


def _plain_pair(job: Job) -> tuple[str, str] | None:
    if not (tree := _tree(job)):
        return None
    pictures = _pictures(tree)
    for listed in listed_pairs(tree, tree.names, pictures, job).values():
        return next((one.source, name) for name, one in listed.items() if one.source)
    return pair_names.plain_pair(pictures)


def _tree(job: Job) -> Tree | None:
    """None for a data set, or for a place that `check` will refuse."""
    with suppress(UserError, OSError):
        source = None if str(job.images).endswith(".parquet") else open_source(str(job.images), job)
        return source.tree if isinstance(source, FileSource) else None
    return None


def _pictures(tree: Tree) -> list[str]:
    """By their names alone, since the form asks after every cell."""
    return [name for name in roles.in_order(tree) if os.path.splitext(name)[1].lower() in decode.SUFFIXES]


def _beside(images: Path, word: str | None) -> Path | None:
    with suppress(OSError):
        folders = [path.name for path in images.parent.iterdir() if path.is_dir() or path.suffix == ".zip"]
        named = next((name for name in folders if name.lower() == word), None)
        if images.exists() and (name := named if word else pair_names.source_folder(images.name, folders)):
            return images.with_name(name)
    return None
