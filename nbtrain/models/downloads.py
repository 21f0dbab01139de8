"""Fetch what a job needs from the Hub, and no more."""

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
from nbtrain.models.header import Header, read_header

INDEXES = ("model_index.json", "modular_model_index.json")
"""A diffusers folder has one of them."""
_LINK = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+)(?:/(?:blob|resolve|tree)/([^/?#]+)/?([^?#]*))?.*"
)
# In order of preference. A .bin file is only ever opened with torch's weights_only loader.
_WEIGHT_FORMS = [(variant, suffix) for suffix in ("safetensors", "bin") for variant in ("fp16", None)]
_WEIGHT_STEM = r"(diffusion_pytorch_model|pytorch_model|model)"


def hub_location(name: str, revision: str | None) -> HubLocation | None:
    """None for a link to another site."""
    if link := _LINK.fullmatch(name):
        return HubLocation(link[1], revision or link[2], unquote(link[3] or "") or None)
    if "://" in name:
        return None
    owner, repo, *file = name.split("/", 2)
    return HubLocation(f"{owner}/{repo}", revision, file[0] if file else None)


def index_among(names: Collection[str]) -> str | None:
    return next((index for index in INDEXES if index in names), None)


def weight_files(names: list[str]) -> tuple[list[str], str | None]:
    """The best set of weight files among one component's `names`, and its variant."""
    for variant, suffix in _WEIGHT_FORMS:
        tag, shard = rf"\.{variant}" if variant else "", r"(-\d+-of-\d+)?"
        pattern = rf"{_WEIGHT_STEM}({shard}{tag}{shard}\.{suffix}|\.{suffix}\.index{tag}\.json)"
        if chosen := [name for name in names if re.fullmatch(pattern, name)]:
            return chosen, variant
    return [], None


def component_files(names: list[str], with_weights: bool) -> list[str]:
    """Those of one component's `names` that loading it needs."""
    small = [name for name in names if name.endswith((".json", ".txt", ".jinja")) and ".index." not in name]
    return small + (weight_files(names)[0] if with_weights else [])


def cached_file(hub: HubLocation, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        found = try_to_load_from_cache(hub.repo, name, revision=hub.revision)
        return Path(found) if isinstance(found, str) else None
    return None


def download(hub: HubLocation, name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]

    bar: Any = Bar if hosts.in_notebook() and not are_progress_bars_disabled() else None
    options = {"revision": hub.revision, "tqdm_class": bar}
    return Path(hub_calls.read(hub.repo, lambda token: hf_hub_download(hub.repo, name, token=token, **options)))


def snapshot_of(file: Path, name: str) -> Path:
    """The cache folder that holds the downloaded `name`. The folder's own name is the commit."""
    return file.parents[name.count("/")]


def list_files(hub: HubLocation, is_enough: Callable[[list[str]], bool] = bool) -> list[str]:
    """The repo's files. When the Hub cannot say, those in the cache will do, if they are enough."""
    from huggingface_hub import HfApi

    def ask(token: hub_calls.Token) -> list[str]:
        info = HfApi().model_info(hub.repo, revision=hub.revision, timeout=30, token=token)
        return [sibling.rfilename for sibling in info.siblings or []]

    snapshot = _cached_snapshot(hub)
    cached = [file.relative_to(snapshot).as_posix() for file in files_under(snapshot)] if snapshot else []
    try:
        return hub_calls.read(hub.repo, ask, is_patient=not is_enough(cached))
    except UserError:
        if is_enough(cached):
            return cached
        raise


def names_in(part: str, names: list[str]) -> list[str]:
    """Of a repo's `names`, those that lie directly in the folder `part`, without it."""
    return [name.rpartition("/")[2] for name in names if name.rpartition("/")[0] == part]


def has_all_weights(names: list[str]) -> bool:
    """Given one component's `names`."""
    files = [name for name in weight_files(names)[0] if not name.endswith(".json")]
    shards = re.search(r"-of-(\d+)", files[0]) if files else None
    return len(files) == (int(shards[1]) if shards else 1)


def _cached_snapshot(hub: HubLocation) -> Path | None:
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE, "--".join(["models", *hub.repo.split("/")]))
    reference = home / "refs" / (hub.revision or "main")
    snapshot = home / "snapshots" / (reference.read_text().strip() if reference.is_file() else reference.name)
    return snapshot if os.path.isdir(snapshot) else None


def download_parts(hub: HubLocation, parts: list[str], weighted: Collection[str] = ()) -> Path:
    """Download subfolders of a diffusers repo from one commit, the `weighted` ones whole, and return the folder."""

    def is_enough(names: list[str]) -> bool:
        has_parts = all(names_in(part, names) for part in parts)
        return has_parts and all(has_all_weights(names_in(part, names)) for part in weighted)

    names = list_files(hub, is_enough)
    folder = download(hub, index_among(names) or INDEXES[0]).parent
    wanted = [f"{part}/{name}" for part in parts for name in component_files(names_in(part, names), part in weighted)]
    for name in wanted:
        download(HubLocation(hub.repo, folder.name), name)
    return folder


def header(hub: HubLocation) -> Header:
    """Of the file that `hub` names, without downloading the rest."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import SafetensorsParsingError

    assert hub.file
    name = hub.file
    if cached := cached_file(hub, name):
        return read_header(cached)
    try:
        found = hub_calls.read(
            hub.repo,
            lambda token: HfApi().parse_safetensors_file_metadata(hub.repo, name, revision=hub.revision, token=token),
        )
    except SafetensorsParsingError:
        raise UserError(f"{hub.repo}/{name} is not a safetensors file. Choose another file.") from None
    return Header({key: tensor.shape for key, tensor in found.tensors.items()}, found.metadata or {})


def only_file(hub: HubLocation, names: list[str], what_it_is_not: str, otherwise: str) -> HubLocation:
    files = [name for name in names if name.endswith(".safetensors")]
    if len(files) != 1:
        choices = f"Name one of its files: {', '.join(f'{hub.repo}/{file}' for file in files[:8])}"
        raise UserError(f"{hub.repo} is not {what_it_is_not}. {choices if files else otherwise}")
    return replace(hub, file=files[0])


def cache_home() -> Path:
    """Where the Hub client keeps downloads, without the time that importing it takes."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    return Path(
        os.environ.get("HF_HUB_CACHE", Path(os.environ.get("HF_HOME", cache / "huggingface"), "hub"))
    ).expanduser()
