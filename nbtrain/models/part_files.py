"""Find and fetch the weights of one part of a model, given as a file, a folder, a Hub id or a link."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from nbtrain.core.errors import UserError
from nbtrain.core.families.spec import Config
from nbtrain.core.files import files_under
from nbtrain.models import downloads, links, web
from nbtrain.models.base import HubLocation, Link, PartFile
from nbtrain.models.configs import read_config
from nbtrain.models.header import SUFFIXES, Header, fingerprint, joined, read_header

_CONFIG = "config.json"


@dataclass(frozen=True)
class Found:
    """A part's weights, as far as they are known without a download. `label` names them in messages."""

    file: PartFile
    label: str
    header: Header
    config: Config | None = None
    """The config that lies beside them, in diffusers' layout."""


def look_up(name: str, setting: str, part: str) -> Found:
    """Return the weights that a setting names. In a folder or a repo, they are looked for in the subfolder `part`."""
    if os.path.isabs(name):
        return _look_up_local(Path(name), setting, part)
    hub = downloads.hub_location(name, None)
    if hub:
        return look_up_on_hub(hub, setting, part)
    link, header = links.look_up(name, None, setting)
    return Found(PartFile(link, size=link.size), web.shown(name), header)


def look_up_on_hub(hub: HubLocation, setting: str, part: str) -> Found:
    """Return the weights in a repo, or in the file or the folder of it that `hub` names."""
    config = None
    if hub.file and hub.file.endswith(SUFFIXES):
        files = [hub.file]
    else:
        folders = (hub.file or part, "")
        names = downloads.list_files(hub, lambda cached: bool(_weights_among(cached, folders)) or _is_one_file(cached))
        files = _weights_among(names, folders)
        if files:
            config = read_config(downloads.download(hub, _beside(files[0], _CONFIG)))
        elif hub.file:
            raise UserError(f"{hub.repo} has no weights in {hub.file}. Check the name.", code="no_such_file")
        else:
            expected = f"a {setting} in diffusers' layout"
            files = [str(downloads.only_file(hub, names, expected, "Choose one with a .safetensors file.").file)]
    header = joined([downloads.header(replace(hub, file=file)) for file in files])
    hub = replace(hub, file=_one_name_for(files))
    return Found(PartFile(hub, size=header.size), f"{hub.repo}/{hub.file}".removesuffix("/."), header, config)


def fetch_part(file: PartFile) -> PartFile:
    """Download a part's weights if they are remote, and return them with their local path and exact revision."""
    source = file.source
    if source is None:
        return file
    if isinstance(source, Link):
        return replace(file, path=links.download(source))
    assert source.file
    names = [source.file]
    if not source.file.endswith(SUFFIXES):
        folders = (source.file,)
        names = _weights_among(
            downloads.list_files(source, lambda cached: bool(_weights_among(cached, folders))), folders
        )
    snapshot = downloads.snapshot_of(downloads.download(source, names[0]), names[0])
    source = replace(source, revision=snapshot.name)
    for name in names[1:]:
        downloads.download(source, name)
    return replace(file, source=source, path=snapshot / _one_name_for(names))


def files_at(path: Path) -> list[Path]:
    """Return the weight files at a part's path: the file itself, or the shards in a folder."""
    if not path.is_dir():
        return [path]
    names, _ = downloads.weight_files(sorted(os.listdir(path)))
    return [path / name for name in names if not name.endswith(".json")]


def fingerprints_at(path: Path) -> list[str]:
    """Return the fingerprint of each weight file at a part's path."""
    return [fingerprint(file) for file in files_at(path)]


def _look_up_local(path: Path, setting: str, part: str) -> Found:
    if not os.path.exists(path):
        raise UserError(
            f"{setting} is {path}, which does not exist. Put it there, or give a Hub id or a link.",
            code=f"{setting}_not_found",
        )
    label = str(path)
    config = None
    if path.is_dir():
        files = _weights_among([file.relative_to(path).as_posix() for file in files_under(path)], (part, ""))
        if not files:
            raise UserError(f"{setting} is {path}, which has no config.json with .safetensors weights. Name the file.")
        config = read_config(path / _beside(files[0], _CONFIG))
        path /= _one_name_for(files)
    header = joined([read_header(file) for file in files_at(path)])
    return Found(PartFile(None, path, header.size), label, header, config)


def _weights_among(names: list[str], folders: tuple[str, ...]) -> list[str]:
    """Return the safetensors files of the first of these folders that has all of them, beside a config."""
    for folder in folders:
        folder = folder.removeprefix(".")
        inside = downloads.names_in(folder, names)
        # A part that is given by itself may compute in fp32, so a half-precision copy comes second.
        whole = [name for name in inside if ".fp16" not in name]
        for choice in (whole, inside):
            weights = [name for name in downloads.weight_files(choice)[0] if name.endswith(".safetensors")]
            if weights and _CONFIG in inside and downloads.has_all_weights(weights):
                return [str(PurePosixPath(folder, name)) for name in sorted(weights)]
    return []


def _one_name_for(files: list[str]) -> str:
    """Return the only file, or the folder of several shards."""
    if len(files) == 1:
        return files[0]
    return str(PurePosixPath(files[0]).parent)


def _beside(file: str, name: str) -> str:
    return str(PurePosixPath(file).with_name(name))


def _is_one_file(names: list[str]) -> bool:
    return len(names) == 1 and names[0].endswith(SUFFIXES)
