"""Find the weights that the `vae` setting names, and check that they suit the model."""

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
"""What a VAE's tensor names begin with: nothing in a file of its own, or a prefix in a whole checkpoint."""
_DEFAULT_SCALING_FACTOR = 0.18215


def describe_vae(name: str, base: Base) -> Vae:
    """Return the VAE of a path, a Hub id or a link, without its weights. Raise `UserError` unless it suits `base`."""
    if not base.spec.takes_other_vae:
        raise UserError(f"{base.family} works only with its own VAE. Leave vae out.", code="vae_is_fixed")
    if os.path.isabs(name):
        label = name
        vae, header, config = _describe_local(Path(name))
    else:
        label = web.shown(name)
        vae, header, config = _describe_remote(name)

    encoder_input = _shape(header, "encoder.conv_in.weight")
    decoder_input = _shape(header, "decoder.conv_in.weight")
    if not encoder_input or not decoder_input:
        raise UserError(
            f"vae is {label}, which holds no whole VAE. Give a VAE's .safetensors file, folder or Hub id.",
            code="not_a_vae",
        )

    own_config = base.configs["vae"]
    fits = decoder_input[:2] == [own_config["block_out_channels"][-1], base.spec.latent_channels(base.configs)]
    if config is not None:
        scale = config.get("scaling_factor", _DEFAULT_SCALING_FACTOR)
        own_scale = own_config.get("scaling_factor", _DEFAULT_SCALING_FACTOR)
        if scale != own_scale or config.get("latents_mean") is not None:
            fits = False
    if not fits:
        raise UserError(
            f"vae is {label}, which is for another kind of model. Give one that is made for {base.family}.",
            code="vae_does_not_fit",
        )
    return vae


def fetch_vae(vae: Vae) -> Vae:
    """Download the VAE if it is remote, and return it with its local file and its exact revision."""
    if isinstance(vae.source, Link):
        return replace(vae, file=links.download(vae.source))
    if vae.source and vae.source.file:
        file = downloads.download(vae.source, vae.source.file)
        commit = downloads.snapshot_of(file, vae.source.file).name
        return Vae(replace(vae.source, revision=commit), file)
    return vae


def _shape(header: Header, name: str) -> list[int]:
    for prefix in PREFIXES:
        if prefix + name in header.shapes:
            return header.shapes[prefix + name]
    return []


def _describe_local(path: Path) -> tuple[Vae, Header, Config | None]:
    if not os.path.exists(path):
        raise UserError(
            f"vae is {path}, which does not exist. Put it there, or give a Hub id or a link.", code="vae_not_found"
        )
    if not path.is_dir():
        return Vae(None, path), read_header(path), None
    found = _diffusers_weights([file.relative_to(path).as_posix() for file in files_under(path)])
    if not found:
        raise UserError(f"vae is {path}, which has no config.json with .safetensors weights. Name the VAE's file.")
    file = path / found
    return Vae(None, file), read_header(file), read_config(file.with_name("config.json"))


def _describe_remote(name: str) -> tuple[Vae, Header, Config | None]:
    hub = downloads.hub_location(name, None)
    if hub is None:
        link, header = links.look_up(name, None, "vae")
        return Vae(link), header, None
    config = None
    if not (hub.file and hub.file.endswith(".safetensors")):
        names = downloads.list_files(hub, _is_enough_to_describe)
        found = _diffusers_weights(names)
        if found:
            hub = HubLocation(hub.repo, hub.revision, found)
            config = read_config(downloads.download(hub, _config_beside(found)))
        else:
            hub = downloads.only_file(hub, names, "a diffusers VAE", "Choose one with a .safetensors file.")
    return Vae(hub), downloads.header(hub), config


def _diffusers_weights(names: list[str]) -> str | None:
    """Return the name of the VAE's weights, in a model's vae folder or at the top, if a config lies beside them."""
    for folder in ("vae/", ""):
        # A VAE computes in fp32, so its half-precision copy comes second.
        for variant in ("", ".fp16"):
            file = f"{folder}diffusion_pytorch_model{variant}.safetensors"
            if file in names and _config_beside(file) in names:
                return file
    return None


def _config_beside(file: str) -> str:
    return Path(file).with_name("config.json").as_posix()


def _is_enough_to_describe(names: list[str]) -> bool:
    if _diffusers_weights(names):
        return True
    return len(names) == 1 and names[0].endswith(".safetensors")
