"""The `vae` setting: find its weights, and check that they suit the model."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.spec import Config
from nbtrain.core.files import files_under
from nbtrain.models import downloads, links, web
from nbtrain.models.base import Base, HubLocation, Link, Vae
from nbtrain.models.configs import read_config
from nbtrain.models.header import Header, read_header

PREFIXES = ("", "first_stage_model.", "vae.")
"""A VAE may stand alone in its file, or be part of a whole checkpoint."""
_USUAL_SCALE = 0.18215


def describe_vae(name: str, base: Base) -> Vae:
    if not base.spec.takes_other_vae:
        raise UserError(f"{base.family} works only with its own VAE. Leave vae out.")
    vae, header, config = _local(Path(name)) if os.path.isabs(name) else _remote(name)
    own, label = base.configs["vae"], name if os.path.isabs(name) else web.shown(name)
    ends = [_shape(header, f"{half}.conv_in.weight") for half in ("encoder", "decoder")]
    if not all(ends):
        raise UserError(f"vae is {label}, which holds no whole VAE. Give a VAE's .safetensors file, folder or Hub id.")
    fits = ends[1][:2] == [own["block_out_channels"][-1], base.spec.latent_channels(base.configs)]
    if config is not None:
        scales = {one.get("scaling_factor", _USUAL_SCALE) for one in (config, own)}
        fits = fits and len(scales) == 1 and config.get("latents_mean") is None
    if not fits:
        raise UserError(f"vae is {label}, which is for another kind of model. Give one that is made for {base.family}.")
    return vae


def fetch_vae(vae: Vae) -> Vae:
    if isinstance(vae.source, Link):
        return replace(vae, file=links.download(vae.source))
    if vae.source and vae.source.file:
        file = downloads.download(vae.source, vae.source.file)
        return Vae(replace(vae.source, revision=downloads.snapshot_of(file, vae.source.file).name), file)
    return vae


def _shape(header: Header, name: str) -> list[int]:
    return next((header.shapes[prefix + name] for prefix in PREFIXES if prefix + name in header.shapes), [])


def _local(path: Path) -> tuple[Vae, Header, Config | None]:
    if not os.path.exists(path):
        raise UserError(f"vae is {path}, which does not exist. Put it there, or give a Hub id or a link.")
    if not path.is_dir():
        return Vae(None, path), read_header(path), None
    found = _diffusers_weights([file.relative_to(path).as_posix() for file in files_under(path)])
    if not found:
        raise UserError(f"vae is {path}, which has no config.json with .safetensors weights. Name the VAE's file.")
    file = path / found
    return Vae(None, file), read_header(file), read_config(file.with_name("config.json"))


def _remote(name: str) -> tuple[Vae, Header, Config | None]:
    hub, config = downloads.hub_location(name, None), None
    if hub is None:
        link, header = links.look_up(name, None, "vae")
        return Vae(link), header, None
    if not (hub.file and hub.file.endswith(".safetensors")):
        names = downloads.list_files(hub, lambda cached: bool(_diffusers_weights(cached)) or _is_one_file(cached))
        if found := _diffusers_weights(names):
            hub = HubLocation(hub.repo, hub.revision, found)
            config = read_config(downloads.download(hub, _config_beside(found)))
        else:
            hub = downloads.only_file(hub, names, "a diffusers VAE", "Choose one with a .safetensors file.")
    return Vae(hub), downloads.header(hub), config


def _diffusers_weights(names: list[str]) -> str | None:
    """In a model's vae folder, or at the top. A VAE computes in fp32, so its half-precision copy comes second."""
    stems = ("diffusion_pytorch_model", "diffusion_pytorch_model.fp16")
    files = (f"{folder}{stem}.safetensors" for folder in ("vae/", "") for stem in stems)
    return next((file for file in files if file in names and _config_beside(file) in names), None)


def _config_beside(file: str) -> str:
    return Path(file).with_name("config.json").as_posix()


def _is_one_file(names: list[str]) -> bool:
    return len(names) == 1 and names[0].endswith(".safetensors")
