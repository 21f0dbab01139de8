"""Describe a single-file checkpoint from its safetensors header."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES, family_of_file, transformer_of_file
from nbtrain.core.families.spec import Configs, FamilySpec
from nbtrain.core.families.stable_diffusion import ZERO_TERMINAL_SNR
from nbtrain.models.base import Base
from nbtrain.models.header import Header
from nbtrain.settings.job import Job

SUPPORTED = (
    f"nbtrain trains text-to-image models of these families: {', '.join(one.title for one in FAMILIES.values())}."
)
OTHER_SCHEDULE = "nbtrain would train it wrongly. Choose an epsilon or v-prediction model, such as the preset {}."
_FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"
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
        _refuse_other_kinds(names, label)
    spec = FAMILIES.get(job.family) or family_of_file(names)
    if spec is None or first_layer is None or len(first_layer) != 4:
        raise UserError(f"{label} is not a whole checkpoint with a UNet, a VAE and its text encoders. {SUPPORTED}")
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


def _refuse_other_kinds(names: list[str], label: str) -> None:
    """Raise `UserError` if the tensors' names are those of a LoRA or of a transformer."""
    if any("lora_" in name for name in names):
        raise UserError(
            f"{label} is a LoRA, not a base model. Give its base as model, and this file as init_lora.",
            code="model_is_a_lora",
        )
    if any("double_blocks." in name for name in names):
        raise UserError(
            f"{label} is a FLUX single file. Give a preset (flux1, flux2-klein) or a diffusers folder.",
            code="unsupported_single_file",
        )
    transformer = transformer_of_file(names)
    if transformer:
        raise UserError(
            f"{label} is a single file of {transformer.title}, which nbtrain trains from diffusers folders. Give the"
            f" preset {transformer.name}, or such a folder.",
            code="unsupported_single_file",
        )


def _stated_prediction(header: Header) -> str | None:
    # The standard says prediction_type, and ComfyUI writes predict_key.
    stated = [header.metadata.get(f"modelspec.{key}", "").lower() for key in ("prediction_type", "predict_key")]
    is_marked = "v_pred" in header.shapes or header.metadata.get("ss_v_parameterization") == "True"
    if is_marked or any(word.startswith("v") for word in stated):
        return "v_prediction"
    if any(word.startswith("eps") for word in stated):
        return "epsilon"
    return None
