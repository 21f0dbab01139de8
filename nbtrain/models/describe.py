"""Work out what a job's base model is from its configs or header, without reading its weights."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES, PRESETS, families_of_pipeline, family_of_file
from nbtrain.core.families.spec import Config
from nbtrain.core.files import read_json
from nbtrain.core.job import Job
from nbtrain.core.practice import practice_model
from nbtrain.core.validation import did_you_mean
from nbtrain.models import downloads
from nbtrain.models.base import Base, HubLocation
from nbtrain.models.header import Header, read_header

_SUPPORTED = "nbtrain trains text-to-image models of the SD1.x, SD2.x, SDXL, FLUX.1 and FLUX.2 klein families."
_CONFIG_FILES = {"scheduler": "scheduler_config.json"}


def describe(job: Job) -> Base:
    """For a preset or a local model, this touches no network. `job` has absolute paths."""
    base = describe_named(job.model, job)
    _require_suitable(job, base)
    if job.prediction_type != "auto":
        base = replace(_with_scheduler(base, prediction_type=job.prediction_type), notes=())
    return base


def require_side(side: int, base: Base, name: str) -> None:
    if side % base.size_multiple:
        nearest = max(1, round(side / base.size_multiple)) * base.size_multiple
        raise UserError(f"{name} is {side}, and {base.family} needs a multiple of {base.size_multiple}. Try {nearest}.")


def _require_suitable(job: Job, base: Base) -> None:
    require_side(job.resolution or base.size_multiple, base, "resolution")
    if not (base.spec.trains_whole or job.training_method.has_frozen_base):
        raise UserError(f'{base.family} is too large to train whole. Use method = "lora".')
    if job.train_text_encoder and not base.spec.trains_text_encoders:
        raise UserError(f"The text encoder of {base.family} is too large to train. Leave train_text_encoder out.")
    if base.spec.fixed_prediction and job.prediction_type != "auto":
        raise UserError(f"{base.family} always predicts its {base.spec.fixed_prediction}. Leave prediction_type out.")


def describe_named(name: str, job: Job) -> Base:
    revision = job.revision if name == job.model else None
    if spec := FAMILIES.get(name):
        return Base(spec.name, spec.configs, spec.has_safety_checker, HubLocation(spec.repo, revision))
    path = practice_model() if name == "practice" else Path(name)
    if not path.is_absolute():
        return _describe_remote(downloads.hub_location(name, revision), job)
    if os.path.isdir(path):
        return describe_folder(path)
    if os.path.isfile(path):
        return replace(_describe_file(read_header(path), str(path), job, _predicts_v_by_yaml(path)), single_file=path)
    raise UserError(
        f"The model {path} does not exist.{did_you_mean(path.name, PRESETS)} "
        f"Give a preset ({', '.join(PRESETS)}), a Hub id, a diffusers folder or a .safetensors file."
    )


def describe_folder(folder: Path) -> Base:
    if not (folder / "model_index.json").is_file():
        inside = [*folder.glob("*.safetensors"), *(index.parent for index in folder.glob("*/model_index.json"))]
        hint = f"Did you mean {inside[0]}?" if inside else "Give a diffusers folder or a .safetensors file as model."
        raise UserError(f"{folder} is not a diffusers model: it has no model_index.json. {hint}")
    index = _config(folder / "model_index.json")
    pipeline = str(index.get("_class_name"))
    candidates = families_of_pipeline(pipeline)
    parts = dict.fromkeys(part for spec in candidates for part in spec.configs)
    configs = {part: _config(folder / part / _CONFIG_FILES.get(part, "config.json")) for part in parts}
    spec = next((spec for spec in candidates if spec.recognises(configs)), None)
    if spec is None:
        raise UserError(f"{folder} holds a {pipeline}. {_SUPPORTED}")
    if any(config.get("quantization_config") for config in configs.values()):
        raise UserError(f'{folder} is already quantised. Give the original model, with quantize = "nf4" if need be.')
    if not spec.takes_only_latents(configs):
        raise UserError(f"{folder} is an inpainting or image-to-image model. {_SUPPORTED}")
    has_checker = (index.get("safety_checker") or [None])[0] is not None
    return Base(spec.name, configs | {"pipeline": index}, has_checker, folder=folder)


def _describe_remote(hub: HubLocation, job: Job) -> Base:
    if not hub.file:
        names = downloads.list_files(hub)
        if "model_index.json" in names:
            parts = sorted({part for spec in FAMILIES.values() for part in spec.configs})
            return replace(
                describe_folder(downloads.download_parts(hub, parts, with_weights=False)), hub=hub, folder=None
            )
        files = [name for name in names if name.endswith(".safetensors")]
        if len(files) != 1:
            choices = f"Name one of its files: {', '.join(f'{hub.repo}/{file}' for file in files[:8])}"
            raise UserError(f"{hub.repo} is not a diffusers model. {choices if files else _SUPPORTED}")
        hub = replace(hub, file=files[0])
    assert hub.file
    cached = downloads.cached_file(hub, hub.file)
    header = read_header(cached) if cached else downloads.remote_header(hub, hub.file)
    return replace(_describe_file(header, f"{hub.repo}/{hub.file}", job), hub=hub)


def _describe_file(header: Header, label: str, job: Job, marked_v: bool = False) -> Base:
    names = list(header.shapes)
    if any("lora_" in name for name in names):
        raise UserError(f"{label} is a LoRA, not a base model. Give its base as model, and this file as init_lora.")
    if any("double_blocks." in name for name in names):
        raise UserError(f"{label} is a FLUX single file. Give a preset (flux1, flux2-klein) or a diffusers folder.")
    spec = FAMILIES.get(job.family) or family_of_file(names)
    first_layer = header.shapes.get("model.diffusion_model.input_blocks.0.0.weight")
    if spec is None or first_layer is None:
        raise UserError(f"{label} is not a whole checkpoint with a UNet, a VAE and its text encoders. {_SUPPORTED}")
    if first_layer[1] != 4:
        raise UserError(f"{label} is an inpainting or image-to-image model. {_SUPPORTED}")
    lender = describe_named(job.config_from, job.replace(config_from=None)) if job.config_from else None
    base = Base(spec.name, (lender or spec).configs)
    if first_layer[0] != base.configs["unet"]["block_out_channels"][0]:
        raise UserError(f"{label} is not the size of {spec.name}. Set config_from to a diffusers folder of its shape.")
    if "ztsnr" in header.shapes:
        base = _with_scheduler(base, rescale_betas_zero_snr=True, timestep_spacing="trailing")
    stated = header.metadata.get("modelspec.prediction_type", "").lower()
    if (
        marked_v
        or "v_pred" in header.shapes
        or stated.startswith("v")
        or header.metadata.get("ss_v_parameterization") == "True"
    ):
        return _with_scheduler(base, prediction_type="v_prediction")
    if stated.startswith("eps"):
        return _with_scheduler(base, prediction_type="epsilon")
    if base.prediction_type == "v_prediction" and not lender:
        note = (
            f'{label} does not say what it predicts, so v-prediction is assumed. For a 512 px "base" model, set'
            ' prediction_type = "epsilon" and resolution = 512.'
        )
        return replace(base, notes=(note,))
    return base


def _predicts_v_by_yaml(path: Path) -> bool:
    """A1111 keeps a model's settings in a YAML file of the same name."""
    beside = path.with_suffix(".yaml")
    return beside.is_file() and re.search(rb"(?m)^\s*parameterization:\s*[\"']?v\b", beside.read_bytes()) is not None


def _with_scheduler(base: Base, **changes: object) -> Base:
    return replace(base, configs=base.configs | {"scheduler": base.configs["scheduler"] | changes})


def _config(file: Path) -> Config:
    try:
        return dict(read_json(file))
    except (OSError, ValueError, TypeError):
        raise UserError(f"The model's {file} is missing or damaged. Download the model again.") from None
