"""Describe a single-file checkpoint from its header."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES, family_of_file
from nbtrain.core.families.spec import Configs, FamilySpec
from nbtrain.core.families.stable_diffusion import ZERO_TERMINAL_SNR
from nbtrain.models import transformer_files
from nbtrain.models.base import Base, HubLocation
from nbtrain.models.header import Header
from nbtrain.models.other_parts import small_files_of
from nbtrain.models.packing import packing_of
from nbtrain.settings.job import Job

SUPPORTED = (
    f"nbtrain trains text-to-image models of these families: {', '.join(one.title for one in FAMILIES.values())}."
)
OTHER_SCHEDULE = "nbtrain would train it wrongly. Choose an epsilon or v-prediction model, such as the preset {}."
_FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"
_SCALES = ("weight_scale", "scale_weight", ".absmax")
_VAE_ENDS = ("first_stage_model.encoder.conv_in.weight", "first_stage_model.decoder.conv_out.weight")
# The line of an A1111 config that marks v-prediction: parameterization: "v"
_V_IN_YAML = re.compile(rb"(?m)^\s*parameterization:\s*[\"']?v\b")


def describe_file(header: Header, label: str, job: Job, config_model: Base | None, marked_v: bool = False) -> Base:
    """Return the base model that a checkpoint holds. Raise `UserError` if nbtrain cannot train it.

    `label` names the file in messages, and `config_model` is the model that `config_from` names. `marked_v` says that
    something outside the file marks it as v-prediction.
    """
    names = list(header.shapes)
    first_layer = header.shapes.get(_FIRST_LAYER)
    # Only without a UNet, since a merge can leave a few of its LoRA's tensors in a whole checkpoint.
    if first_layer is None:
        _refuse_a_lora(names, label)
        transformer = transformer_files.recognise(header, config_model)
        if transformer:
            return _describe_transformer(transformer, header, label, config_model)
    if config_model and "unet" not in config_model.configs and first_layer:
        raise UserError(
            f"{label} is a Stable Diffusion checkpoint, and config_from is {config_model.family}. Correct it."
        )
    spec = FAMILIES.get(job.family) or family_of_file(names)
    if spec is None or first_layer is None or len(first_layer) != 4:
        raise UserError(
            f"{label} is not a whole checkpoint of Stable Diffusion, nor a transformer that nbtrain knows. {SUPPORTED}",
            code="unknown_model_file",
        )
    if packing_of(header, label).is_quantised and any(name.endswith(_SCALES) for name in names):
        raise UserError(
            f"{label} is a quantised checkpoint of {spec.title}. Use its fp16 file.", code="already_quantized"
        )
    edm_marks = [name for name in names if name.startswith("edm_") or ".edm_" in name]
    if edm_marks:
        raise UserError(
            f"{label} is an EDM model, like Playground v2.5 and CosXL: it has the mark {edm_marks[0]}."
            f" {OTHER_SCHEDULE.format(spec.name)}",
            code="other_schedule",
        )

    out_channels, in_channels, _, _ = first_layer
    configs = (config_model or spec).configs
    if in_channels != configs["unet"].get("in_channels", 4):
        configs = configs | {"unet": configs["unet"] | {"in_channels": in_channels}}
    require_known_inputs(spec, configs, label)
    if not job.vae and not all(name in header.shapes for name in _VAE_ENDS):
        raise UserError(
            f'{label} has no VAE. Set vae to the one that its maker names, or to vae = "{spec.repo}".',
            code="model_has_no_vae",
        )
    base = Base(spec.name, configs)
    if out_channels != base.configs["unet"]["block_out_channels"][0]:
        raise UserError(f"{label} is not the size of {spec.name}. Set config_from to a diffusers folder of its shape.")

    if "ztsnr" in header.shapes:
        base = base.with_scheduler(**ZERO_TERMINAL_SNR)
    if marked_v:
        return base.with_scheduler(prediction_type="v_prediction")
    stated = _stated_prediction(header)
    if stated:
        return base.with_scheduler(prediction_type=stated)
    if base.prediction_type == "v_prediction" and not config_model:
        note = (
            f'{label} does not say what it predicts, so v-prediction is assumed. For a 512 px "base" model, set'
            ' prediction_type = "epsilon" and resolution = 512.'
        )
        return replace(base, notes=(note,))
    return base


def require_known_inputs(spec: FamilySpec, configs: Configs, label: str) -> None:
    """Raise `UserError` if the model takes further inputs, as one for inpainting does."""
    if not spec.has_known_inputs(configs):
        raise UserError(f"{label} is an inpainting or image-to-image model. {SUPPORTED}", code="inpainting_model")


def predicts_v_by_yaml(path: Path) -> bool:
    """Return whether the YAML config that A1111 keeps beside a checkpoint says that it uses v-prediction."""
    config = path.with_suffix(".yaml")
    return config.is_file() and _V_IN_YAML.search(config.read_bytes()) is not None


def _refuse_a_lora(names: list[str], label: str) -> None:
    if any("lora_" in name for name in names):
        raise UserError(
            f"{label} is a LoRA, not a base model. Give its base as model, and this file as init_lora.",
            code="model_is_a_lora",
        )


def _describe_transformer(base: Base, header: Header, label: str, config_model: Base | None) -> Base:
    """Return the model around a transformer's file. Its other parts are those of `config_model`, or of the preset."""
    spec = base.spec
    packing = packing_of(header, label)
    if config_model and config_model.spec.implementation != spec.implementation:
        raise UserError(
            f"{label} is {spec.title}, and config_from is {config_model.spec.title}. Leave config_from out.",
            code="config_of_other_family",
        )
    transformer_files.require_transformer(header, label, base)
    base = replace(base, packings={spec.denoiser: packing}, file_size=header.size)
    if config_model:
        packings = config_model.packings | base.packings
        return replace(base, lender=config_model.hub, folder=config_model.folder, packings=packings)

    lender = spec.repo
    if spec.turbo and spec.names_turbo(label):  # its scheduler is not the base's
        lender = spec.turbo.repo
    small_files = {part: file for part, file in small_files_of(spec.name).items() if part != spec.denoiser}
    return replace(base, lender=HubLocation(lender), small_files=small_files)


def _stated_prediction(header: Header) -> str | None:
    # The standard says prediction_type, and ComfyUI writes predict_key.
    stated = [header.metadata.get(f"modelspec.{key}", "").lower() for key in ("prediction_type", "predict_key")]
    is_marked = "v_pred" in header.shapes or header.metadata.get("ss_v_parameterization") == "True"
    if is_marked or any(word.startswith("v") for word in stated):
        return "v_prediction"
    if any(word.startswith("eps") for word in stated):
        return "epsilon"
    return None
