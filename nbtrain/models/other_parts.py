"""Check the weights that stand in for a model's own: the job's `vae` and `text_encoder`, and a preset's small files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nbtrain.core.errors import UserError
from nbtrain.core.families.flow import FlowSpec
from nbtrain.core.families.small_files import SMALL_FILES
from nbtrain.models import part_files, transformer_files
from nbtrain.models.base import Base, HubLocation, PartFile
from nbtrain.models.packing import packing_of
from nbtrain.models.part_files import Found
from nbtrain.models.weight_names import VAE_PREFIXES
from nbtrain.settings.job import Job

_DEFAULT_SCALING_FACTOR = 0.18215
_HAS_MOVED = ("no_such_file", "not_found", "unreachable")


def given_parts(job: Job, base: Base) -> dict[str, PartFile]:
    """Return the job's `vae` and `text_encoder` by part, without their weights. Raise `UserError` unless they fit."""
    parts = {}
    if job.vae:
        parts["vae"] = _checked_vae(part_files.look_up(job.vae, "vae", "vae"), base)
    for name in job.text_encoders:
        part, file = _text_encoder(name, base)
        if part in parts:
            raise UserError.about("text_encoder", f"text_encoder names two files for the {part}. Give one of them.")
        parts[part] = file
    return parts


def small_files_of(preset: str) -> dict[str, PartFile]:
    """Return a preset's small files by part, as far as they are known without the Hub."""
    files = {}
    for part, file in SMALL_FILES.get(preset, {}).items():
        location = HubLocation(file.repo, file=file.path)
        files[part] = PartFile(location, size=round(file.gigabytes * 1e9), packing=file.packing)
    return files


def with_checked_small_files(base: Base, say: Callable[[str, str], None]) -> Base:
    """Ask the Hub about the small files that the model would use. One that has moved gives way to the maker's own.

    `say` is given a notice and its code. A gated repo raises `UserError` here, before anything is downloaded.
    """
    checked = {}
    for part, file in base.small_files.items():
        hub = file.source
        assert isinstance(hub, HubLocation)
        if part in base.parts:
            continue
        if hub.revision:  # a run began on it, so no other will do
            checked[part] = file
            continue
        try:
            found = part_files.look_up_on_hub(hub, "model", part)
            checked[part] = replace(found.file, packing=packing_of(found.header, found.label))
        except UserError as error:
            if error.code not in _HAS_MOVED:
                raise
            maker = base.lender or base.hub
            assert maker
            text = f"{hub.repo}/{hub.file} cannot be had, so the {part} comes from {maker.repo}, which is larger."
            say(text, "small_file_moved")
    return replace(base, small_files=checked)


def _text_encoder(name: str, base: Base) -> tuple[str, PartFile]:
    """Return the part that a text encoder's weights are for, and those weights."""
    spec = base.spec
    if not isinstance(spec, FlowSpec):
        message = f"{base.family} comes with its text encoders, so it takes no text_encoder. Leave it out."
        raise UserError.about("text_encoder", message, "text_encoder_is_fixed")
    parts = [part for part in spec.text_encoders if part not in spec.parts_in_file]
    # Of a whole model's folder, the large encoder is meant.
    found = part_files.look_up(name, "text_encoder", parts[-1])
    packing = packing_of(found.header, found.label)
    misfit = None
    for part in parts:
        misfit = transformer_files.text_encoder_misfit(found.header, base, part)
        if misfit is None:
            return part, replace(found.file, packing=packing)
    message = (
        f"text_encoder is {found.label}, which {misfit}. Give the text encoder of {spec.title}, or leave it out for"
        " the preset's."
    )
    raise UserError.about("text_encoder", message, "text_encoder_does_not_fit")


def _checked_vae(found: Found, base: Base) -> PartFile:
    def shape(name: str) -> list[int]:
        # Qwen-Image's VAE has names of its own, by which it is known to be a VAE where it does not fit.
        for spelling in (name, name.replace("conv_in", "conv1")):
            for prefix in VAE_PREFIXES:
                if prefix + spelling in found.header.shapes:
                    return found.header.shapes[prefix + spelling]
        return []

    decoder_input = shape("decoder.conv_in.weight")
    if not shape("encoder.conv_in.weight") or not decoder_input:
        raise UserError(
            f"vae is {found.label}, which holds no whole VAE. Give a VAE's .safetensors file, folder or Hub id.",
            code="not_a_vae",
        )
    fits = decoder_input[:2] == [base.spec.decoder_width(base.configs), base.spec.latent_channels(base.configs)]
    if found.config is not None:
        own_config = base.configs["vae"]
        scale = found.config.get("scaling_factor", _DEFAULT_SCALING_FACTOR)
        if scale != own_config.get("scaling_factor", _DEFAULT_SCALING_FACTOR):
            fits = False
        if found.config.get("latents_mean") is not None and "z_dim" not in own_config:
            fits = False
    if not fits:
        raise UserError(
            f"vae is {found.label}, which is for another kind of model. Give one that is made for {base.family}.",
            code="vae_does_not_fit",
        )
    return found.file
