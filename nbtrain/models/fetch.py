"""Download a described base model, check its files, and compute its identity from their content."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.spec import Terms
from nbtrain.core.files import digest
from nbtrain.models import downloads, links
from nbtrain.models.base import Base
from nbtrain.models.configs import CARD, read_terms
from nbtrain.models.describe import config_model_of, describe, describe_named
from nbtrain.models.header import fingerprint
from nbtrain.models.vae import fetch_vae
from nbtrain.settings.job import Job

# By part, a way to do without its weights.
_ALTERNATIVES = {"vae": ", or set vae", "safety_checker": ", or set safety_checker = false"}


def fetch(base: Base, job: Job) -> Base:
    """Download whatever is missing of the model, and return it with its local paths, identity and licence."""
    vae = fetch_vae(base.vae) if base.vae else None
    if base.single_file or base.link or (base.hub and base.hub.file):
        fetched = _fetch_single_file(base, job)
    else:
        fetched = _fetch_folder(base, job)
    identity = fetched.identity
    if vae and vae.file:
        identity = digest(identity, fingerprint(vae.file))
    return replace(fetched, vae=vae, identity=identity, terms=_licence_terms(fetched, job), adapters=base.adapters)


def caption_tokenizer(base: Base) -> Path | None:
    """Return the folder of the tokenizer that decides where captions are cut off, or None if it is not downloaded."""
    name = base.spec.caption_limit[0]
    if base.folder:
        return base.folder / name
    if base.hub:
        config = downloads.cached_file(base.hub, f"{name}/tokenizer_config.json")
        if config:
            return config.parent
    return None


def _fetch_folder(base: Base, job: Job) -> Base:
    weighted = [part for part in base.spec.weighted_parts if part != "vae" or not job.vae]
    # A full model's export carries the checker along, even if this job does not run it.
    needs_checker = base.has_safety_checker and (job.safety_checker or not job.training_method.has_frozen_base)
    if base.hub:
        parts = [*base.spec.weighted_parts, *base.spec.tokenizers, "scheduler"]
        with_weights = list(weighted)
        if needs_checker:
            parts += ["safety_checker", "feature_extractor"]
            with_weights.append("safety_checker")
        folder = downloads.download_parts(base.hub, parts, with_weights)
        base = replace(describe(job, folder), hub=replace(base.hub, revision=folder.name))
    assert base.folder

    # Taking the fingerprints also checks that the files are there and complete.
    weights = [_weight_fingerprints(base.folder / part) for part in weighted]
    if needs_checker and base.has_safety_checker:
        _weight_fingerprints(base.folder / "safety_checker")
    tokenizers = _tokenizer_fingerprints(base, base.folder)
    if base.hub:
        return replace(base, identity=base.folder.name)  # the commit
    return replace(base, identity=digest(weights, tokenizers, _identifying_configs(base)))


def _fetch_single_file(base: Base, job: Job) -> Base:
    # A single file holds no tokenizer, so one is borrowed before the long download.
    config_model = config_model_of(job) or describe_named(base.family, job.replace(revision=None))
    folder = config_model.folder
    try:
        if config_model.hub:
            folder = downloads.download_parts(config_model.hub, base.spec.tokenizers)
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
    identity = digest(fingerprint(base.single_file), _tokenizer_fingerprints(base, folder), _identifying_configs(base))
    return replace(base, folder=folder, identity=identity)


def _licence_terms(base: Base, job: Job) -> Terms:
    if job.model == "practice":
        return {"license": "apache-2.0"}
    if base.hub and base.hub.repo == base.spec.repo:
        return base.spec.terms
    if base.hub:
        with suppress(UserError):  # the Hub is out of reach
            card = downloads.cached_file(base.hub, CARD)
            if not card and CARD in downloads.list_files(base.hub):
                card = downloads.download(base.hub, CARD)
            if card:
                return read_terms(card, base.hub.repo)
    elif base.folder and not base.single_file:
        return read_terms(base.folder / CARD)
    return {}


def _weight_fingerprints(folder: Path) -> list[str]:
    names: list[str] = []
    if folder.is_dir():
        names, _ = downloads.weight_files(sorted(os.listdir(folder)))
    if not names:
        alternative = _ALTERNATIVES.get(folder.name, "")
        raise UserError(
            f"The model has no weights in {folder}. Download it again, whole{alternative}.", code="no_weights"
        )
    return [fingerprint(folder / name) for name in names]


def _tokenizer_fingerprints(base: Base, folder: Path) -> list[str]:
    fingerprints = []
    for part in base.spec.tokenizers:
        file = folder / part / "tokenizer.json"
        if not file.is_file():
            file = folder / part / "vocab.json"
        # transformers would load an empty folder silently, and read every caption as unknown tokens.
        if not file.is_file():
            raise UserError(
                f"The model has no tokenizer in {folder / part}. Download it again, whole.", code="no_tokenizer"
            )
        fingerprints.append(fingerprint(file))
    return fingerprints


def _identifying_configs(base: Base) -> list[object]:
    # The scheduler is left out: a job can override it, and it is part of each cache key that depends on it.
    configs: list[object] = []
    for part in base.spec.weighted_parts:
        configs.append({key: value for key, value in base.configs[part].items() if not key.startswith("_")})
    return configs
