"""Bring a described base model's files to this machine, check them, and name them by content."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.spec import Terms
from nbtrain.core.files import digest
from nbtrain.models import downloads, links
from nbtrain.models.base import Base, HubLocation
from nbtrain.models.configs import CARD, read_terms
from nbtrain.models.describe import describe, describe_named, lender_of
from nbtrain.models.header import fingerprint
from nbtrain.models.vae import fetch_vae
from nbtrain.settings.job import Job


def fetch(base: Base, job: Job) -> Base:
    vae, adapters = base.vae and fetch_vae(base.vae), base.adapters
    is_one_file = base.single_file or base.link or (base.hub and base.hub.file)
    base = _fetch_single_file(base, job) if is_one_file else _fetch_folder(base, job)
    identity = digest(base.identity, fingerprint(vae.file)) if vae and vae.file else base.identity
    return replace(base, vae=vae, identity=identity, terms=_terms(base, job), adapters=adapters)


def caption_tokenizer(base: Base) -> Path | None:
    """The folder of the tokenizer that decides where captions are cut off, if it is on this machine already."""
    name = base.spec.caption_limit[0]
    if base.folder:
        return base.folder / name
    cached = downloads.cached_file(base.hub, f"{name}/tokenizer_config.json") if base.hub else None
    return cached.parent if cached else None


def _fetch_folder(base: Base, job: Job) -> Base:
    weighted = [part for part in base.spec.weighted_parts if part != "vae" or not job.vae]
    # A full model's export carries the checker along, even if this job does not run it.
    checks = base.has_safety_checker and (job.safety_checker or not job.training_method.has_frozen_base)
    if base.hub:
        checker = ["safety_checker", "feature_extractor"] if checks else []
        parts = [*base.spec.weighted_parts, *base.spec.tokenizers, "scheduler", *checker]
        folder = downloads.download_parts(base.hub, parts, [*weighted, *checker[:1]])
        base = replace(describe(job, folder), hub=replace(base.hub, revision=folder.name))
    assert base.folder
    prints = [_weight_prints(base.folder / part, ", or set vae" if part == "vae" else "") for part in weighted]
    if checks and base.has_safety_checker:
        _weight_prints(base.folder / "safety_checker", ", or set safety_checker = false")
    tokenizers = _tokenizer_prints(base, base.folder)
    return replace(base, identity=base.folder.name if base.hub else digest(prints, tokenizers, _settings(base)))


def _fetch_single_file(base: Base, job: Job) -> Base:
    # A single file holds no tokenizer, so one is borrowed before the long download.
    lender = lender_of(job) or describe_named(base.family, job.replace(revision=None))
    try:
        folder = downloads.download_parts(lender.hub, base.spec.tokenizers) if lender.hub else lender.folder
    except UserError as error:
        raise UserError(
            f"A single file has no tokenizer, and borrowing one failed: {error} "
            f"Or set config_from to any {base.family} diffusers folder."
        ) from None
    assert folder
    if base.link:
        base = replace(describe(job, links.download(base.link)), link=base.link)
    elif base.hub and base.hub.file:
        file = downloads.download(base.hub, base.hub.file)
        commit = downloads.snapshot_of(file, base.hub.file).name
        base = replace(describe(job, file), hub=replace(base.hub, revision=commit))
    assert base.single_file
    identity = digest(fingerprint(base.single_file), _tokenizer_prints(base, folder), _settings(base))
    return replace(base, folder=folder, identity=identity)


def _terms(base: Base, job: Job) -> Terms:
    if job.model == "practice":
        return {"license": "apache-2.0"}
    if base.hub:
        return base.spec.terms if base.hub.repo == base.spec.repo else _terms_on_hub(base.hub)
    return read_terms(base.folder / CARD) if base.folder and not base.single_file else {}


def _terms_on_hub(hub: HubLocation) -> Terms:
    with suppress(UserError):  # it has no card, or the Hub is out of reach
        if card := downloads.cached_file(hub, CARD):
            return read_terms(card, hub.repo)
        if CARD in downloads.list_files(hub):
            return read_terms(downloads.download(hub, CARD), hub.repo)
    return {}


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
