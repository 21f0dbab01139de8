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
from nbtrain.models.base import Base, HubLocation, PartFile
from nbtrain.models.configs import CARD, read_terms
from nbtrain.models.describe import config_model_of, describe, describe_named
from nbtrain.models.header import fingerprint
from nbtrain.models.part_files import fetch_part, fingerprints_at
from nbtrain.settings.job import Job

# By part, a way to do without its weights.
_ALTERNATIVES = {"vae": ", or set vae", "safety_checker": ", or set safety_checker = false"}


def fetch(base: Base, job: Job) -> Base:
    """Download whatever is missing of the model, and return it with its local paths, identity and licence.

    Of a preset, the files that suit the job's `quantize` are taken.
    """
    base = base.with_files_for(job.quantize)
    # The maker's repo comes first, since it may be gated.
    if base.is_in_single_file(base.spec.denoiser):
        fetched = _fetch_single_file(base, job)
    else:
        fetched = _fetch_folder(base, job)
    parts = {part: fetch_part(file) for part, file in base.parts.items()}
    training_adapter = None
    if base.training_adapter:
        training_adapter = fetch_part(base.training_adapter)
    return replace(
        fetched,
        parts=parts,
        small_files={},
        training_adapter=training_adapter,
        is_distilled=base.is_distilled,
        identity=_with_parts(fetched.identity, parts),
        encoders_identity=_with_parts(fetched.identity, _without_denoiser(base, parts)),
        terms=_licence_terms(fetched, job),
        adapters=base.adapters,
    )


def lacks_denoiser(base: Base, job: Job) -> bool:
    """Return whether the denoiser has yet to be downloaded, apart from the model's other parts."""
    base = base.with_files_for(job.quantize)
    if not (base.hub and base.downloads_denoiser_apart):
        return False
    file = base.parts.get(base.spec.denoiser)
    if file and isinstance(file.source, HubLocation):
        return not downloads.has_cached_weights(file.source, file.source.file or "")
    return not downloads.has_cached_weights(base.hub, base.spec.denoiser)


def fetch_encoders(base: Base, job: Job) -> Base:
    """Download all of a Hub model but its denoiser, and return a model that can encode text and photos."""
    base = base.with_files_for(job.quantize)
    weighted = [part for part in base.parts_in_folder if part != base.spec.denoiser]
    fetched = _download_folder(base, job, _all_folders(base), weighted)
    assert fetched.folder
    parts = {part: fetch_part(file) for part, file in _without_denoiser(base, base.parts).items()}
    return replace(fetched, parts=parts, small_files={}, encoders_identity=_with_parts(fetched.folder.name, parts))


def caption_tokenizer(base: Base) -> Path | None:
    """Return the folder of the tokenizer that decides where captions are cut off, or None if it is not downloaded."""
    name = base.spec.caption_limit[0]
    if base.folder:
        return base.tokenizer_folder(name)
    hub = base.lender or base.hub
    if hub:
        for folder in (name, "text_encoder"):
            config = downloads.cached_file(hub, f"{folder}/tokenizer_config.json")
            if config:
                return config.parent
    return None


def _without_denoiser(base: Base, parts: dict[str, PartFile]) -> dict[str, PartFile]:
    return {part: file for part, file in parts.items() if part != base.spec.denoiser}


def _with_parts(identity: str, parts: dict[str, PartFile]) -> str:
    """Return the identity of a model in which these fetched parts take the place of its own."""
    for _, file in sorted(parts.items()):
        assert file.path
        identity = digest(identity, *fingerprints_at(file.path))
    return identity


def _download_folder(base: Base, job: Job, parts: list[str], with_weights: list[str]) -> Base:
    assert base.hub
    folder = downloads.download_parts(base.hub, parts, with_weights, base.spec.optional_folders)
    return replace(describe(job, folder), hub=replace(base.hub, revision=folder.name))


def _fetch_folder(base: Base, job: Job) -> Base:
    weighted = base.parts_in_folder
    # A full model's export carries the checker along, even if this job does not run it.
    needs_checker = base.has_safety_checker and (job.safety_checker or not job.training_method.has_frozen_base)
    if base.hub:
        parts = _all_folders(base)
        with_weights = list(weighted)
        if needs_checker:
            parts += ["safety_checker", "feature_extractor"]
            with_weights.append("safety_checker")
        base = _download_folder(base, job, parts, with_weights)
    assert base.folder

    # Taking the fingerprints also checks that the files are there and complete.
    weights = [_weight_fingerprints(base.folder / part) for part in weighted]
    if needs_checker and base.has_safety_checker:
        _weight_fingerprints(base.folder / "safety_checker")
    tokenizers = _tokenizer_fingerprints(base)
    if base.hub:
        return replace(base, identity=base.folder.name)  # the commit
    return replace(base, identity=digest(weights, tokenizers, _identifying_configs(base)))


def _fetch_single_file(base: Base, job: Job) -> Base:
    # What the file lacks is borrowed before the long download.
    borrowed_parts = base.parts_in_folder
    lender = base.lender
    if lender:
        folder = downloads.download_parts(lender, _all_folders(base), borrowed_parts, base.spec.optional_folders)
        lender = replace(lender, revision=folder.name)
        job = job.replace(config_from=folder)  # a preset's configs have only what a plan needs
    else:
        folder = base.folder or _borrow_tokenizers(base, job)

    if base.link:
        base = replace(describe(job, links.download(base.link)), link=base.link)
    elif base.hub and base.hub.file:
        file = downloads.download(base.hub, base.hub.file)
        commit = downloads.snapshot_of(file, base.hub.file).name
        base = replace(describe(job, file), hub=replace(base.hub, revision=commit))
    elif lender:
        base = describe(job, base.single_file)
    base = replace(base, folder=folder, lender=lender)
    assert base.single_file
    identity = digest(fingerprint(base.single_file), _tokenizer_fingerprints(base), _identifying_configs(base))
    for part in borrowed_parts:
        identity = digest(identity, _weight_fingerprints(folder / part))
    return replace(base, identity=identity)


def _borrow_tokenizers(base: Base, job: Job) -> Path:
    """Return a diffusers folder with the tokenizers for a checkpoint of Stable Diffusion."""
    config_model = config_model_of(job) or describe_named(base.family, job.replace(revision=None))
    if config_model.folder:
        return config_model.folder
    assert config_model.hub
    try:
        return downloads.download_parts(config_model.hub, base.spec.tokenizers)
    except UserError as error:
        raise UserError(
            f"A single file has no tokenizer, and borrowing one failed: {error} "
            f"Or set config_from to any {base.family} diffusers folder."
        ) from None


def _all_folders(base: Base) -> list[str]:
    return [*base.spec.weighted_parts, *base.spec.tokenizers, "scheduler"]


def _licence_terms(base: Base, job: Job) -> Terms:
    if job.model == "practice":
        return {"license": "apache-2.0"}
    if base.hub and base.hub.repo in base.spec.own_repos:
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


def _tokenizer_fingerprints(base: Base) -> list[str]:
    fingerprints = []
    for name in base.spec.tokenizers:
        folder = base.tokenizer_folder(name)
        file = folder / "tokenizer.json"
        if not file.is_file():
            file = folder / "vocab.json"
        # transformers would load an empty folder silently, and read every caption as unknown tokens.
        if not file.is_file():
            raise UserError(f"The model has no tokenizer in {folder}. Download it again, whole.", code="no_tokenizer")
        fingerprints.append(fingerprint(file))
    return fingerprints


def _identifying_configs(base: Base) -> list[object]:
    # The scheduler is left out: a job can override it, and it is part of each cache key that depends on it.
    configs: list[object] = []
    for part in base.spec.weighted_parts:
        configs.append({key: value for key, value in base.configs[part].items() if not key.startswith("_")})
    return configs
