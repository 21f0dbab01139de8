"""Fetch what a job needs from the Hub and no more, with a next step for each way that can fail."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nbtrain.core import hosts
from nbtrain.core.bars import Bar
from nbtrain.core.errors import NbtrainError, UserError, summary
from nbtrain.models.base import HubLocation
from nbtrain.models.header import Header

_LINK = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+)(?:/(?:blob|resolve|tree)/([^/?#]+)/?([^?#]*))?.*"
)
# In order of preference. A .bin file is only ever opened with torch's weights_only loader.
_WEIGHT_FORMS = [(variant, suffix) for suffix in ("safetensors", "bin") for variant in ("fp16", None)]
_WEIGHT_STEM = r"(diffusion_pytorch_model|pytorch_model|model)"


def hub_location(name: str, revision: str | None) -> HubLocation:
    if link := _LINK.fullmatch(name):
        return HubLocation(link[1], revision or link[2], unquote(link[3] or "") or None)
    if "://" in name:
        raise UserError("model is a link outside the Hugging Face Hub. Download the file, and give its path as model.")
    owner, repo, *file = name.split("/", 2)
    return HubLocation(f"{owner}/{repo}", revision, file[0] if file else None)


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


@contextmanager
def explained(repo: str, kind: str = "model") -> Iterator[None]:
    """Replace the Hub client's errors with what to do about them."""
    from huggingface_hub import errors

    try:
        yield
    except NbtrainError:
        raise
    except Exception as error:
        causes = _causes(error)
        page = f"https://huggingface.co/{repo}" if kind == "model" else f"https://huggingface.co/datasets/{repo}"
        status = next((c.response.status_code for c in causes if isinstance(c, errors.HfHubHTTPError)), None)

        def saw(*kinds: type[BaseException]) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        if saw(errors.GatedRepoError):
            message = (
                f"{repo} is gated. Accept its licence at {page}, then log in with `hf auth login` or set HF_TOKEN."
            )
        elif saw(errors.RevisionNotFoundError):
            message = f"{repo} has no such revision. Check `revision` against the branches and tags at {page}."
        elif saw(errors.RemoteEntryNotFoundError):
            message = f"{repo} has no such file. Check its name at {page}."
        elif saw(errors.RepositoryNotFoundError, errors.HFValidationError) or status in (401, 404):
            message = (
                f"{repo} was not found, on this machine or as a {kind} on the Hub. Check the spelling; if it is"
                " private, log in with `hf auth login`."
            )
        elif status == 403:
            message = f"The Hub refused access to {repo}. Check at {page} that your account and token may read it."
        elif status or saw(errors.LocalEntryNotFoundError) or is_connection_error(error):
            message = (
                f"{repo} is not in the cache, and the Hub cannot be reached. Go online (and unset HF_HUB_OFFLINE), or"
                " give a local path."
            )
        elif saw(OSError):
            message = (
                f"Downloading {repo} failed: {summary(error)}. Check the free disk space; HF_HOME moves the downloads."
            )
        else:
            raise
        raise UserError(message) from None


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error else []


def is_connection_error(error: BaseException) -> bool:
    # By name, since the client's HTTP library differs between its versions.
    return any(
        kind.__name__ in ("TransportError", "ConnectionError", "TimeoutError")
        for cause in _causes(error)
        for kind in type(cause).__mro__
    )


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
    with explained(hub.repo):
        return Path(hf_hub_download(hub.repo, name, revision=hub.revision, tqdm_class=bar))


def snapshot_of(file: Path, name: str) -> Path:
    """The cache folder that holds the downloaded `name`. The folder's own name is the commit."""
    return file.parents[name.count("/")]


def list_files(hub: HubLocation) -> list[str]:
    """The repo's files; when the Hub cannot say, those in the cache."""
    from huggingface_hub import HfApi

    try:
        with explained(hub.repo):
            info = HfApi().model_info(hub.repo, revision=hub.revision, timeout=30)
            return [sibling.rfilename for sibling in info.siblings or []]
    except UserError:
        if snapshot := _cached_snapshot(hub):
            return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        raise


def _cached_snapshot(hub: HubLocation) -> Path | None:
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE, "--".join(["models", *hub.repo.split("/")]))
    reference = home / "refs" / (hub.revision or "main")
    snapshot = home / "snapshots" / (reference.read_text().strip() if reference.is_file() else reference.name)
    return snapshot if os.path.isdir(snapshot) else None


def download_parts(hub: HubLocation, parts: list[str], with_weights: bool) -> Path:
    """Download the named subfolders of a diffusers repo, all from one commit, and return the folder."""
    names = list_files(hub)
    folder = download(hub, "model_index.json").parent
    for part in parts:
        inside = [name.partition("/")[2] for name in names if name.startswith(f"{part}/") and name.count("/") == 1]
        for name in component_files(inside, with_weights):
            download(HubLocation(hub.repo, folder.name), f"{part}/{name}")
    return folder


def remote_header(hub: HubLocation, name: str) -> Header:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import SafetensorsParsingError

    with explained(hub.repo):
        try:
            found = HfApi().parse_safetensors_file_metadata(hub.repo, name, revision=hub.revision)
        except SafetensorsParsingError:
            raise UserError(f"{hub.repo}/{name} is not a safetensors file. Choose another file.") from None
    return Header({key: tensor.shape for key, tensor in found.tensors.items()}, found.metadata or {})
