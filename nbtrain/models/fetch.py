"""Bring a described base model's files to this machine, check them, and name them by content."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.files import digest
from nbtrain.core.job import Job
from nbtrain.models import downloads
from nbtrain.models.base import Base
from nbtrain.models.describe import describe, describe_named
from nbtrain.models.header import fingerprint


def fetch(base: Base, job: Job) -> Base:
    if base.single_file or (base.hub and base.hub.file):
        return _fetch_single_file(base, job)
    weighted = base.spec.weighted_parts
    # A full model's export carries the checker along, even if this job does not run it.
    checks = base.has_safety_checker and (job.safety_checker or not job.training_method.has_frozen_base)
    if base.hub:
        parts = [*weighted, *base.spec.tokenizers, "scheduler"]
        if checks:
            parts += ["safety_checker", "feature_extractor"]
        folder = downloads.download_parts(base.hub, parts, with_weights=True)
        # What was downloaded has the last word over a preset's built-in description.
        base = replace(describe(job.replace(model=folder)), hub=replace(base.hub, revision=folder.name))
    assert base.folder
    prints = [_weight_prints(base.folder / part) for part in weighted]
    if checks and base.has_safety_checker:
        _weight_prints(base.folder / "safety_checker", ", or set safety_checker = false")
    tokenizers = _tokenizer_prints(base, base.folder)
    return replace(base, identity=base.folder.name if base.hub else digest(prints, tokenizers, _settings(base)))


def caption_tokenizer(base: Base) -> Path | None:
    """The folder of the tokenizer that decides where captions are cut off, if it is on this machine already."""
    name = base.spec.caption_limit[0]
    if base.folder:
        return base.folder / name
    cached = downloads.cached_file(base.hub, f"{name}/tokenizer_config.json") if base.hub else None
    return cached.parent if cached else None


def _fetch_single_file(base: Base, job: Job) -> Base:
    # A single file holds no tokenizer, so one is borrowed before the long download.
    lender = describe_named(job.config_from or base.family, job.replace(config_from=None))
    try:
        folder = (
            downloads.download_parts(lender.hub, base.spec.tokenizers, with_weights=False)
            if lender.hub
            else lender.folder
        )
    except UserError as error:
        raise UserError(
            f"A single file has no tokenizer, and borrowing one failed: {error} "
            f"Or set config_from to any {base.family} diffusers folder."
        ) from None
    assert folder
    if base.hub and base.hub.file:
        file = downloads.download(base.hub, base.hub.file)
        base = replace(
            base, single_file=file, hub=replace(base.hub, revision=downloads.snapshot_of(file, base.hub.file).name)
        )
    assert base.single_file
    identity = digest(fingerprint(base.single_file), _tokenizer_prints(base, folder), _settings(base))
    return replace(base, folder=folder, identity=identity)


def _weight_prints(folder: Path, other_fix: str = "") -> list[str]:
    names, _ = downloads.weight_files(sorted(os.listdir(folder)) if folder.is_dir() else [])
    if not names:
        raise UserError(f"The model has no weights in {folder}. Download it again, whole{other_fix}.")
    return [fingerprint(folder / name) for name in names]


def _tokenizer_prints(base: Base, folder: Path) -> list[str]:
    prints = []
    for part in base.spec.tokenizers:
        # transformers would load an empty folder without a word, and read every caption as unknown tokens.
        files = [file for name in ("tokenizer.json", "vocab.json") if (file := folder / part / name).is_file()]
        if not files:
            raise UserError(f"The model has no tokenizer in {folder / part}. Download it again, whole.")
        prints.append(fingerprint(files[0]))
    return prints


def _settings(base: Base) -> list[object]:
    # The scheduler is left out: a job can override it, and it is part of each key that depends on it.
    configs = [base.configs[part] for part in base.spec.weighted_parts]
    return [{key: value for key, value in config.items() if not key.startswith("_")} for config in configs]
