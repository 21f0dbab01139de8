"""What a single-file checkpoint is, from its header."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES, family_of_file, transformer_of_file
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


def describe_file(header: Header, label: str, job: Job, lender: Base | None, marked_v: bool = False) -> Base:
    """`lender` is the model that `config_from` names."""
    names, first_layer = list(header.shapes), header.shapes.get(_FIRST_LAYER)
    # A merge can leave a few of its LoRA's tensors in a whole checkpoint.
    if first_layer is None and any("lora_" in name for name in names):
        raise UserError(f"{label} is a LoRA, not a base model. Give its base as model, and this file as init_lora.")
    if first_layer is None and any("double_blocks." in name for name in names):
        raise UserError(f"{label} is a FLUX single file. Give a preset (flux1, flux2-klein) or a diffusers folder.")
    if first_layer is None and (transformer := transformer_of_file(names)):
        raise UserError(
            f"{label} is a single file of {transformer.title}, which nbtrain trains from diffusers folders. Give the"
            f" preset {transformer.name}, or such a folder."
        )
    spec = FAMILIES.get(job.family) or family_of_file(names)
    if spec is None or first_layer is None or len(first_layer) != 4:
        raise UserError(f"{label} is not a whole checkpoint with a UNet, a VAE and its text encoders. {SUPPORTED}")
    if mark := next((name for name in names if re.search(r"(^|\.)edm_", name)), None):
        raise UserError(
            f"{label} is an EDM model, like Playground v2.5 and CosXL: it has the mark {mark}."
            f" {OTHER_SCHEDULE.format(spec.name)}"
        )
    configs = (lender or spec).configs
    if first_layer[1] != configs["unet"].get("in_channels", 4):
        configs = configs | {"unet": configs["unet"] | {"in_channels": first_layer[1]}}
    if not spec.has_known_inputs(configs):
        raise UserError(f"{label} is an inpainting or image-to-image model. {SUPPORTED}")
    if not job.vae and not all(name in header.shapes for name in _VAE_ENDS):
        raise UserError(f'{label} has no VAE. Set vae to the one that its maker names, or to vae = "{spec.repo}".')
    base = Base(spec.name, configs)
    if first_layer[0] != base.configs["unet"]["block_out_channels"][0]:
        raise UserError(f"{label} is not the size of {spec.name}. Set config_from to a diffusers folder of its shape.")
    if "ztsnr" in header.shapes:
        base = base.with_scheduler(**ZERO_TERMINAL_SNR)
    if stated := "v_prediction" if marked_v else _stated_prediction(header):
        return base.with_scheduler(prediction_type=stated)
    if base.prediction_type == "v_prediction" and not lender:
        note = (
            f'{label} does not say what it predicts, so v-prediction is assumed. For a 512 px "base" model, set'
            ' prediction_type = "epsilon" and resolution = 512.'
        )
        return replace(base, notes=(note,))
    return base


def predicts_v_by_yaml(path: Path) -> bool:
    """A1111 keeps a model's settings in a YAML file of the same name."""
    beside = path.with_suffix(".yaml")
    return beside.is_file() and re.search(rb"(?m)^\s*parameterization:\s*[\"']?v\b", beside.read_bytes()) is not None


def _stated_prediction(header: Header) -> str | None:
    # The standard says prediction_type, and ComfyUI writes predict_key.
    stated = [header.metadata.get(f"modelspec.{key}", "").lower() for key in ("prediction_type", "predict_key")]
    is_marked = "v_pred" in header.shapes or header.metadata.get("ss_v_parameterization") == "True"
    if is_marked or any(word.startswith("v") for word in stated):
        return "v_prediction"
    return "epsilon" if any(word.startswith("eps") for word in stated) else None
