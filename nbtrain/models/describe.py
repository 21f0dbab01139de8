"""Work out what a job's base model is from its configs or header, without reading its weights."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES, HUB_PRESETS, PRESETS, families_of_pipeline, preset_of
from nbtrain.core.practice import has_practice_model, practice_model
from nbtrain.models import downloads, links
from nbtrain.models.base import Base, HubLocation
from nbtrain.models.checkpoint_files import OTHER_SCHEDULE, SUPPORTED, describe_file, predicts_v_by_yaml
from nbtrain.models.configs import read_config
from nbtrain.models.header import Header, read_header
from nbtrain.models.vae import describe_vae
from nbtrain.settings.defaults import Facts, choose_defaults
from nbtrain.settings.job import Job
from nbtrain.settings.validation import did_you_mean

_CONFIG_FILES = {"scheduler": "scheduler_config.json"}
_DISTILLED = (
    "This model is distilled to draw in a few steps. Training wears that away, and its pictures turn blurry. Train on"
    ' model = "{}", and draw on the distilled one with run.sample(prompt, turbo=True).'
)


def describe(job: Job, downloaded: Path | None = None, known: Base | None = None) -> Base:
    """For a preset or a local model, this touches no network. `job` has absolute paths.

    What was `downloaded` for the job has the last word over what was known before.
    `known` is an earlier result for the same model and VAE, which is then only checked against the job.
    """
    if known:
        _require_suitable(job, known)
        return replace(known, reads_source=job.has_pairs)
    base = describe_named(str(downloaded or job.model), job)
    if preset := preset_of(job.model):
        base = base.with_scheduler(**preset.scheduler)
    _require_suitable(job, base)
    base = replace(base, reads_source=job.has_pairs)
    if job.prediction_type != "auto":
        base = replace(base.with_scheduler(prediction_type=job.prediction_type), notes=())
    if base.spec.names_turbo(job.model) or base.configs.get("pipeline", {}).get("is_distilled"):
        base = replace(base, notes=(*base.notes, _DISTILLED.format(base.family)))
    return replace(base, vae=describe_vae(job.vae, base)) if job.vae and not downloaded else base


def facts_of(base: Base) -> Facts:
    """Return what the defaults need to know about a base model."""
    return Facts(base.spec, has_zero_terminal_snr=bool(base.configs["scheduler"].get("rescale_betas_zero_snr")))


def with_defaults_for(job: Job, base: Base) -> Job:
    """Return a job that has no photos, such as one for sampling, with the defaults that suit its base model."""
    said = job.given()
    defaults = choose_defaults(said, facts_of(base))
    return job.with_values({name: default.value for name, default in defaults.items() if name not in said})


def require_side(side: int, base: Base, name: str) -> None:
    if side % base.size_multiple:
        nearest = max(1, round(side / base.size_multiple)) * base.size_multiple
        raise UserError(f"{name} is {side}, and {base.family} needs a multiple of {base.size_multiple}. Try {nearest}.")


def _require_suitable(job: Job, base: Base) -> None:
    require_side(job.resolution or base.size_multiple, base, "resolution")
    if job.has_pairs and not base.spec.source_as:
        able = " or ".join(spec.name for spec in FAMILIES.values() if spec.source_as)
        raise UserError(f"{base.family} cannot be given a source, so it cannot learn from pairs. Use {able}.")
    if job.has_pairs and job.source_dropout and base.spec.source_as == "tokens":
        raise UserError(f"{base.family} has no guidance by the source, so it needs no source_dropout. Leave it out.")
    if not (base.spec.trains_whole or job.training_method.has_frozen_base):
        raise UserError(f'{base.family} is too large to train whole. Use method = "lora".')
    if job.train_text_encoder and not base.spec.trains_text_encoders:
        raise UserError(f"The text encoder of {base.family} is too large to train. Leave train_text_encoder out.")
    if job.conv_rank and not base.spec.convolution_targets:
        raise UserError(f"{base.family} has no convolutions to adapt. Leave conv_rank out.")
    if job.clip_skip and not base.spec.reads_in_chunks:
        raise UserError(f"{base.family} takes no text from CLIP's layers. Leave clip_skip out.")
    layers = min(int(base.configs[part].get("num_hidden_layers", 12)) for part in base.spec.text_encoders)
    if job.clip_skip and job.clip_skip > layers:
        raise UserError(f"clip_skip is {job.clip_skip}, and this model's text encoder has {layers} layers. Lower it.")
    if job.preview_negative_prompt and not base.takes_negative_prompt:
        raise UserError("This model's guidance is distilled, so it takes no preview_negative_prompt. Leave it out.")
    if base.spec.fixed_prediction and job.prediction_type != "auto":
        raise UserError(f"{base.family} always predicts its {base.spec.fixed_prediction}. Leave prediction_type out.")
    is_flow = base.prediction_type == "flow"
    if is_flow and job.sampler != "euler" and "sampler" in job.model_fields_set:
        raise UserError(f"{base.family} is sampled with Euler only. Leave sampler out.")
    if not is_flow and job.timestep_shift != "scheduler" and "timestep_shift" in job.model_fields_set:
        raise UserError(f"timestep_shift is for the flow models, and {base.family} is none. Leave it out.")


def describe_named(name: str, job: Job) -> Base:
    revision = job.revision if name == job.model else None
    if preset := HUB_PRESETS.get(name):
        spec = preset.spec
        return Base(spec.name, spec.configs, spec.has_safety_checker, HubLocation(preset.repo, revision, preset.file))
    if name == "practice" and not has_practice_model():
        raise UserError(
            "This nbtrain came inside a notebook, without the practice model. Run the first cells of a shared"
            " quickstart, or install nbtrain from its wheel or repository."
        )
    path = practice_model() if name == "practice" else Path(name)
    if not path.is_absolute():
        if hub := downloads.hub_location(name, revision):
            return _describe_on_hub(hub, job)
        link, header = links.look_up(name, revision, "model")
        return replace(_describe_file(header, link.name, job), link=link)
    if os.path.isdir(path):
        return describe_folder(path, job.model)
    if os.path.isfile(path):
        return replace(_describe_file(read_header(path), str(path), job, predicts_v_by_yaml(path)), single_file=path)
    raise UserError(
        f"The model {path} does not exist.{did_you_mean(path.name, PRESETS)} "
        f"Give a preset ({', '.join(PRESETS)}), a Hub id, a link, a diffusers folder or a .safetensors file."
    )


def describe_folder(folder: Path, label: str) -> Base:
    index_name = next((name for name in downloads.INDEXES if (folder / name).is_file()), None)
    if index_name is None:
        inside = [*folder.glob("*.safetensors"), *(index.parent for index in folder.glob("*/*model_index.json"))]
        hint = f"Did you mean {inside[0]}?" if inside else "Give a diffusers folder or a .safetensors file as model."
        raise UserError(f"{label} is not a diffusers model: it has no model_index.json. {hint}")
    index = read_config(folder / index_name)
    pipeline = str(index.get("_class_name"))
    candidates = families_of_pipeline(pipeline)
    parts = dict.fromkeys(part for spec in candidates for part in spec.configs)
    configs = {part: read_config(folder / part / _CONFIG_FILES.get(part, "config.json")) for part in parts}
    spec = next((spec for spec in candidates if spec.recognises(configs)), None)
    if spec is None:
        raise UserError(f"{label} holds a {pipeline}. {SUPPORTED}")
    if any(config.get("quantization_config") for config in configs.values()):
        raise UserError(f'{label} is already quantised. Give the original model, with quantize = "nf4" if need be.')
    if not spec.has_known_inputs(configs):
        raise UserError(f"{label} is an inpainting or image-to-image model. {SUPPORTED}")
    configs["pipeline"] = index
    if obstacle := spec.obstacle(configs):
        raise UserError(f"{label} {obstacle}. {OTHER_SCHEDULE.format(spec.name)}")
    has_checker = (index.get("safety_checker") or [None])[0] is not None
    return Base(spec.name, configs, has_checker, folder=folder)


def lender_of(job: Job) -> Base | None:
    """The model that lends a single file its configs, if the job names one."""
    if not job.config_from:
        return None
    lender = describe_named(job.config_from, job.replace(model=job.config_from, config_from=None, revision=None))
    if lender.single_file or lender.link or "unet" not in lender.configs:
        raise UserError("config_from has to be a Stable Diffusion model in diffusers' layout: a folder or a Hub id.")
    return lender


def _describe_on_hub(hub: HubLocation, job: Job) -> Base:
    if not hub.file:
        names = downloads.list_files(hub, _is_described_by)
        if downloads.index_among(names):
            known = {part for spec in FAMILIES.values() for part in spec.configs}
            parts = sorted(part for part in known if downloads.names_in(part, names))
            return replace(describe_folder(downloads.download_parts(hub, parts), hub.repo), hub=hub, folder=None)
        hub = downloads.only_file(hub, names, "a diffusers model", SUPPORTED)
    return replace(_describe_file(downloads.header(hub), f"{hub.repo}/{hub.file}", job), hub=hub)


def _is_described_by(names: list[str]) -> bool:
    """Whether these of a repo's files are all that describing it needs."""
    if not downloads.index_among(names):
        return any(name.endswith(".safetensors") for name in names)
    return any(all(downloads.names_in(part, names) for part in spec.configs) for spec in FAMILIES.values())


def _describe_file(header: Header, label: str, job: Job, marked_v: bool = False) -> Base:
    return describe_file(header, label, job, lender_of(job), marked_v)
