"""List and download the files that a job needs from a Hub repo, and no others."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nbtrain.core import hosts
from nbtrain.core.bars import Bar
from nbtrain.core.errors import UserError
from nbtrain.core.files import files_under
from nbtrain.models import hub_calls
from nbtrain.models.base import HubLocation
from nbtrain.models.header import SUFFIXES, Header, header_bytes, parse_header, read_header

INDEXES = ("model_index.json", "modular_model_index.json")
"""The names of a pipeline's index file. A diffusers folder has one of them."""
# A link to a repo, or to a file in it: "https://huggingface.co/owner/name/blob/main/model.safetensors".
_HUB_LINK = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/(?P<repo>[^/]+/[^/?#]+)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)/?(?P<file>[^?#]*))?.*"
)
# In order of preference. A .bin file is only ever opened with torch's weights_only loader.
_WEIGHT_FORMS = [("fp16", "safetensors"), (None, "safetensors"), ("fp16", "bin"), (None, "bin")]
_WEIGHT_STEM = r"(diffusion_pytorch_model|pytorch_model|model)"
_OPTIONAL_SHARD = r"(-\d+-of-\d+)?"
# The number of shards: 3 in "model-00001-of-00003.safetensors".
_SHARD_COUNT = re.compile(r"-of-(\d+)")


def hub_location(name: str, revision: str | None) -> HubLocation | None:
    """Parse `owner/name`, `owner/name/file` or a link to the Hub. Return None for a link to another site."""
    link = _HUB_LINK.fullmatch(name)
    if link:
        file = unquote(link["file"] or "")
        return HubLocation(link["repo"], revision or link["revision"], file or None)
    if "://" in name:
        return None
    owner, repo, *rest = name.split("/", 2)
    if rest:
        return HubLocation(f"{owner}/{repo}", revision, rest[0])
    return HubLocation(f"{owner}/{repo}", revision)


def index_among(names: Collection[str]) -> str | None:
    """Return the name of the pipeline's index file, or None if `names` has none."""
    return next((index for index in INDEXES if index in names), None)


def weight_files(names: list[str]) -> tuple[list[str], str | None]:
    """Return the preferred set of weight files among one component's file names, and its variant: "fp16" or None."""
    for variant, suffix in _WEIGHT_FORMS:
        tag = rf"\.{variant}" if variant else ""
        # "model.fp16-00001-of-00002.safetensors". The shard's number may also come before the variant.
        weights = rf"{_OPTIONAL_SHARD}{tag}{_OPTIONAL_SHARD}\.{suffix}"
        # "model.safetensors.index.fp16.json"
        shard_index = rf"\.{suffix}\.index{tag}\.json"
        pattern = re.compile(rf"{_WEIGHT_STEM}({weights}|{shard_index})")
        matching = [name for name in names if pattern.fullmatch(name)]
        if matching:
            return matching, variant
    return [], None


def component_files(names: list[str], with_weights: bool) -> list[str]:
    """Return those of one component's file names that loading it needs."""
    files = [name for name in names if name.endswith((".json", ".txt", ".jinja")) and ".index." not in name]
    if with_weights:
        weights, _ = weight_files(names)
        files += weights
    return files


def cached_file(hub: HubLocation, name: str) -> Path | None:
    """Return a repo's file from the Hub client's cache, or None if it is not there. This needs no network."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        found = try_to_load_from_cache(hub.repo, name, revision=hub.revision)
        if isinstance(found, str):
            return Path(found)
    return None


def download(hub: HubLocation, name: str) -> Path:
    """Download one file of a repo into the Hub client's cache, and return its path."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]

    bar: Any = None
    if hosts.in_notebook() and not are_progress_bars_disabled():
        bar = Bar
    options = {"revision": hub.revision, "tqdm_class": bar}
    return Path(hub_calls.read(hub.repo, lambda token: hf_hub_download(hub.repo, name, token=token, **options)))


def snapshot_of(file: Path, name: str) -> Path:
    """Return the cache's snapshot folder, given a downloaded file and its name in the repo.

    The folder is named after the commit.
    """
    return file.parents[name.count("/")]


def list_files(hub: HubLocation, is_enough: Callable[[list[str]], bool] = bool) -> list[str]:
    """Return the names of a repo's files.

    If the Hub cannot be asked, return the names in the cache, provided that `is_enough` accepts them.
    """
    from huggingface_hub import HfApi

    def ask(token: hub_calls.Token) -> list[str]:
        info = HfApi().model_info(hub.repo, revision=hub.revision, timeout=30, token=token)
        return [sibling.rfilename for sibling in info.siblings or []]

    snapshot = _cached_snapshot(hub)
    cached = []
    if snapshot:
        cached = [file.relative_to(snapshot).as_posix() for file in files_under(snapshot)]
    try:
        return hub_calls.read(hub.repo, ask, retry=not is_enough(cached))
    except UserError:
        if is_enough(cached):
            return cached
        raise


def names_in(part: str, names: list[str]) -> list[str]:
    """Return the bare names of a repo's files that lie directly in the folder `part`."""
    inside = []
    for name in names:
        folder, _, file = name.rpartition("/")
        if folder == part:
            inside.append(file)
    return inside


def has_all_weights(names: list[str]) -> bool:
    """Return whether one component's file names include its weights, with every shard."""
    weights, _ = weight_files(names)
    files = [name for name in weights if not name.endswith(".json")]
    if not files:
        return False
    shard_count = _SHARD_COUNT.search(files[0])
    if shard_count:
        return len(files) == int(shard_count[1])
    return len(files) == 1


def has_cached_weights(hub: HubLocation, name: str) -> bool:
    """Return whether the cache has the repo's weight file of this name, or all weights of the folder of this name."""
    snapshot = _cached_snapshot(hub)
    if snapshot is None:
        return False
    path = snapshot / name
    return path.is_file() or (path.is_dir() and has_all_weights(os.listdir(path)))


def _cached_snapshot(hub: HubLocation) -> Path | None:
    from huggingface_hub import constants

    repo_cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *hub.repo.split("/")]))
    reference = repo_cache / "refs" / (hub.revision or "main")
    commit = reference.name
    if reference.is_file():  # the revision is a branch or a tag
        commit = reference.read_text().strip()
    snapshot = repo_cache / "snapshots" / commit
    return snapshot if os.path.isdir(snapshot) else None


def download_parts(
    hub: HubLocation, parts: list[str], weighted: Collection[str] = (), optional: Collection[str] = ()
) -> Path:
    """Download components of a diffusers repo, all from one commit, and return the model's folder.

    Of the `parts` that are not in `weighted`, only configs and other small files are downloaded. The repo may
    lack those in `optional`.
    """

    def is_enough(names: list[str]) -> bool:
        has_parts = all(names_in(part, names) for part in parts if part not in optional)
        return has_parts and all(has_all_weights(names_in(part, names)) for part in weighted)

    names = list_files(hub, is_enough)
    folder = download(hub, index_among(names) or INDEXES[0]).parent
    at_commit = HubLocation(hub.repo, folder.name)
    for part in parts:
        for name in component_files(names_in(part, names), with_weights=part in weighted):
            download(at_commit, f"{part}/{name}")
    return folder


def header(hub: HubLocation) -> Header:
    """Return the header of the file that `hub` names, without downloading its tensors."""
    assert hub.file
    cached = cached_file(hub, hub.file)
    if cached:
        return read_header(cached)
    position = 0

    def read(count: int) -> bytes:
        nonlocal position
        if count == 0:
            return b""
        data = hub_calls.read(hub.repo, lambda token: _read_range(hub, position, count, token))
        position += len(data)
        return data

    return parse_header(header_bytes(read), f"{hub.repo}/{hub.file}", None)


def _read_range(hub: HubLocation, start: int, count: int, token: hub_calls.Token) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(hub.repo, str(hub.file), revision=hub.revision)
    headers = build_hf_headers(token=token) | {"Range": f"bytes={start}-{start + count - 1}"}
    response = get_session().get(url, headers=headers, timeout=60)
    if response.status_code == 416:  # the file ends before `start`
        return b""
    hf_raise_for_status(response)
    if response.status_code == 200:  # a mirror may send the whole file
        return bytes(response.content[start : start + count])
    return bytes(response.content)


def only_file(hub: HubLocation, names: list[str], expected: str, advice_if_none: str) -> HubLocation:
    """Return the location of a repo's only safetensors or GGUF file.

    If it has none or several, raise a `UserError` that says it is not `expected`, such as "a diffusers model".
    """
    files = [name for name in names if name.endswith(SUFFIXES)]
    if not files:
        raise UserError(f"{hub.repo} is not {expected}. {advice_if_none}")
    if len(files) > 1:
        choices = ", ".join(f"{hub.repo}/{file}" for file in files[:8])
        raise UserError(f"{hub.repo} is not {expected}. Name one of its files: {choices}")
    return replace(hub, file=files[0])


def cache_home() -> Path:
    """Return the folder in which the Hub client keeps downloads, without importing the client, which is slow."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    hf_home = Path(os.environ.get("HF_HOME", user_cache / "huggingface"))
    return Path(os.environ.get("HF_HUB_CACHE", hf_home / "hub")).expanduser()
