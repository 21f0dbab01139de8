"""Work out what a job's base model is from its configs or header, without reading its weights."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES, HUB_PRESETS, PRESETS, families_of_pipeline, preset_of
from nbtrain.core.families.small_files import NF4, Packing
from nbtrain.core.families.spec import Configs, FamilySpec
from nbtrain.core.families.stable_diffusion import ZERO_TERMINAL_SNR
from nbtrain.core.practice import has_practice_model, practice_model
from nbtrain.core.text import counted
from nbtrain.models import downloads, links
from nbtrain.models.base import Base, HubLocation
from nbtrain.models.checkpoint_files import (
    OTHER_SCHEDULE,
    SUPPORTED,
    describe_file,
    predicts_v_by_yaml,
    require_known_inputs,
)
from nbtrain.models.configs import read_config
from nbtrain.models.header import SUFFIXES, read_header
from nbtrain.models.other_parts import given_parts, small_files_of
from nbtrain.settings.defaults import Facts, choose_defaults
from nbtrain.settings.job import Job
from nbtrain.settings.preview_prompts import PreviewOptions, PreviewPrompt
from nbtrain.settings.samplers import FLOW_SAMPLER
from nbtrain.settings.validation import did_you_mean

_CONFIG_FILES = {"scheduler": "scheduler_config.json"}


def describe(job: Job, downloaded: Path | None = None, known: Base | None = None) -> Base:
    """Return the job's base model, without its weights. Raise `UserError` if it does not suit the job.

    The job's paths must be absolute. A preset or a local model needs no network. `downloaded` is the local copy of a
    remote model, which is then described in its place. `known` is an earlier result for the same model and parts, which
    is then only checked against the job.
    """
    if known:
        _require_suitable(job, known)
        return _with_sources_of(job, known)

    base = describe_named(str(downloaded or job.model), job)
    preset = preset_of(job.model)
    if preset:
        base = base.with_scheduler(**preset.scheduler)
    _require_suitable(job, base)
    base = _with_sources_of(job, base)
    if job.prediction_type != "auto":
        base = base.with_scheduler(prediction_type=job.prediction_type)
        base = replace(base, notes=())  # the only note so far is about a guessed prediction type
    if job.zero_terminal_snr:
        base = _with_zero_terminal_snr(base)
    file_name = base.link.name if base.link else job.model
    is_distilled = base.spec.names_turbo(file_name) or base.spec.is_distilled(base.configs)
    base = replace(base, is_distilled=is_distilled)
    if downloaded:
        return base
    return replace(base, parts=given_parts(job, base))


def _with_zero_terminal_snr(base: Base) -> Base:
    if base.prediction_type != "v_prediction":
        message = (
            f"zero_terminal_snr needs a v-prediction model, and this one predicts its {base.prediction_type}. Leave it"
            " out, or set prediction_type if that is wrong."
        )
        raise UserError.about("zero_terminal_snr", message, "needs_v_prediction")
    return base.with_scheduler(**ZERO_TERMINAL_SNR)


def _with_sources_of(job: Job, base: Base) -> Base:
    return replace(base, reads_source=job.objective.takes_source, references=len(job.further_sources))


def facts_of(base: Base) -> Facts:
    """Return what the defaults need to know about a base model."""
    has_zero_terminal_snr = bool(base.configs["scheduler"].get("rescale_betas_zero_snr"))
    return Facts(base.spec, has_zero_terminal_snr, base.is_distilled)


def with_defaults_for(job: Job, base: Base) -> Job:
    """Return a job that has no photos, such as one for sampling, with the defaults that suit its base model."""
    given = job.given()
    defaults = choose_defaults(given, facts_of(base))
    return job.with_values({name: default.value for name, default in defaults.items() if name not in given})


def require_side(side: int, base: Base, name: str) -> None:
    """Raise `UserError` unless the model can take an image side of that many pixels. `name` is the setting's name."""
    if side % base.size_multiple:
        nearest = max(1, round(side / base.size_multiple)) * base.size_multiple
        raise UserError(
            f"{name} is {side}, and {base.family} needs a multiple of {base.size_multiple}. Try {nearest}.",
            code="size_not_a_multiple",
        )


def require_source_count(count: int, base: Base) -> None:
    """Raise `UserError` if the model cannot be given that many sources for one picture."""
    if count <= base.spec.most_sources:
        return
    message = f"{base.family} takes at most {counted(base.spec.most_sources, 'source')} for a picture, not {count}."
    able = [spec.name for spec in FAMILIES.values() if spec.most_sources >= count]
    if able:
        message += f" Give fewer, or use {' or '.join(able)}."
    raise UserError.about("sources", message, "too_many_sources")


def _require_suitable(job: Job, base: Base) -> None:
    """Raise `UserError` for the first of the job's settings that the model cannot honour."""
    require_side(job.resolution or base.size_multiple, base, "resolution")
    if job.objective.takes_source and not base.spec.source_as:
        able = " or ".join(spec.name for spec in FAMILIES.values() if spec.source_as)
        raise UserError(
            f"{base.family} cannot be given a source, so it cannot learn from pairs. Use {able}.",
            code="cannot_learn_from_pairs",
        )
    require_source_count(1 + len(job.further_sources), base)
    if job.objective.takes_source and job.source_dropout and base.spec.source_as == "tokens":
        raise UserError(
            f"{base.family} has no guidance by the source, so it needs no source_dropout. Leave it out.",
            code="no_source_guidance",
        )
    if not (base.spec.trains_whole or job.training_method.has_frozen_base):
        raise UserError(
            f'{base.family} is too large to train whole. Use method = "lora".', code="too_large_to_train_whole"
        )
    if job.train_text_encoder and not base.spec.trains_text_encoders:
        raise UserError(
            f"The text encoder of {base.family} is too large to train. Leave train_text_encoder out.",
            code="untrainable_text_encoder",
        )
    if job.embedding_vectors and not base.spec.reads_in_chunks:
        message = (
            f'An embedding is for SD1.x, SD2 and SDXL, and this is {base.family}. Train a LoRA, with method = "lora".'
        )
        raise UserError.about("method", message, "takes_no_embedding")
    if job.conv_rank and not base.spec.convolution_targets:
        raise UserError(f"{base.family} has no convolutions to adapt. Leave conv_rank out.", code="no_convolutions")
    if job.clip_skip and not base.spec.reads_in_chunks:
        raise UserError(f"{base.family} takes no text from CLIP's layers. Leave clip_skip out.", code="no_clip_layers")
    layers = min(int(base.configs[part].get("num_hidden_layers", 12)) for part in base.spec.text_encoders)
    if job.clip_skip and job.clip_skip > layers:
        raise UserError(f"clip_skip is {job.clip_skip}, and this model's text encoder has {layers} layers. Lower it.")
    if job.preview_negative_prompt and not base.takes_negative_prompt:
        raise UserError("This model's guidance is distilled, so it takes no preview_negative_prompt. Leave it out.")
    for line in job.preview_prompts:
        _require_usable_options(PreviewPrompt.parse(line).options, base)
    if base.spec.fixed_prediction and job.prediction_type != "auto":
        raise UserError(
            f"{base.family} always predicts its {base.spec.fixed_prediction}. Leave prediction_type out.",
            code="fixed_prediction_type",
        )
    is_flow = base.prediction_type == "flow"
    if is_flow and job.sampler != FLOW_SAMPLER and "sampler" in job.model_fields_set:
        raise UserError(f"{base.family} is sampled with Euler only. Leave sampler out.")
    if not is_flow and job.timestep_shift != "scheduler" and "timestep_shift" in job.model_fields_set:
        raise UserError(f"timestep_shift is for the flow models, and {base.family} is none. Leave it out.")


def _require_usable_options(options: PreviewOptions, base: Base) -> None:
    if options.negative_prompt and not base.takes_negative_prompt:
        message = "This model's guidance is distilled, so it takes no negative prompt. Take --n out of preview_prompts."
        raise UserError.about("preview_prompts", message, "takes_no_negative_prompt")
    for side in filter(None, [options.width, options.height]):
        require_side(side, base, "preview_prompts")


def describe_named(name: str, job: Job) -> Base:
    """Return the model that a preset's name, a Hub id, a link or an absolute path stands for."""
    revision = job.revision if name == job.model else None
    preset = HUB_PRESETS.get(name)
    if preset:
        spec = preset.spec
        location = HubLocation(preset.repo, revision, preset.file)
        return Base(spec.name, spec.configs, spec.has_safety_checker, location, small_files=small_files_of(name))
    if name == "practice" and not has_practice_model():
        raise UserError(
            "This nbtrain came inside a notebook, without the practice model. Run the first cells of a shared"
            " quickstart, or install nbtrain from its wheel or repository."
        )
    path = practice_model() if name == "practice" else Path(name)
    if not path.is_absolute():
        hub = downloads.hub_location(name, revision)
        if hub:
            return _describe_on_hub(hub, job)
        link, header = links.look_up(name, revision, "model")
        return replace(describe_file(header, link.name, job, config_model_of(job)), link=link)
    if os.path.isdir(path):
        return describe_folder(path, job.model)
    if os.path.isfile(path):
        header = read_header(path)
        base = describe_file(header, str(path), job, config_model_of(job), marked_v=predicts_v_by_yaml(path))
        return replace(base, single_file=path)
    raise UserError(
        f"The model {path} does not exist.{did_you_mean(path.name, PRESETS)} "
        f"Give a preset ({', '.join(PRESETS)}), a Hub id, a link, a diffusers folder or a single file."
    )


def describe_folder(folder: Path, label: str) -> Base:
    """Return the model in a diffusers folder. `label` names it in error messages."""
    index_name = next((name for name in downloads.INDEXES if (folder / name).is_file()), None)
    if index_name is None:
        models_inside = list(folder.glob("*.safetensors"))
        models_inside += [index.parent for index in folder.glob("*/*model_index.json")]
        if models_inside:
            hint = f"Did you mean {models_inside[0]}?"
        else:
            hint = "Give a diffusers folder or a .safetensors file as model."
        raise UserError(
            f"{label} is not a diffusers model: it has no model_index.json. {hint}", code="not_a_diffusers_model"
        )

    index = read_config(folder / index_name)
    pipeline = str(index.get("_class_name"))
    candidates = families_of_pipeline(pipeline)
    configs = {}
    for candidate in candidates:
        for part, usual_config in candidate.configs.items():
            if part in candidate.optional_folders and not (folder / part).is_dir():
                configs[part] = usual_config
            elif part not in configs:
                configs[part] = read_config(folder / part / _CONFIG_FILES.get(part, "config.json"))

    spec = next((spec for spec in candidates if spec.recognises(configs)), None)
    if spec is None:
        raise UserError(f"{label} holds a {pipeline}. {SUPPORTED}")
    packings = _take_packings(configs, spec, label)
    require_known_inputs(spec, configs, label)
    configs["pipeline"] = index
    obstacle = spec.obstacle(configs)
    if obstacle:
        raise UserError(f"{label} {obstacle}. {OTHER_SCHEDULE.format(spec.name)}", code="other_schedule")
    # The index lists each component as [library, class], and an absent one as [null, null].
    checker = index.get("safety_checker")
    has_checker = bool(checker and checker[0] is not None)
    return Base(spec.name, configs, has_checker, folder=folder, packings=packings)


def _take_packings(configs: Configs, spec: FamilySpec, label: str) -> dict[str, Packing]:
    """Take the marks of quantisation out of the configs. Raise `UserError` for any but a transformer's NF4."""
    packings = {}
    for part, config in configs.items():
        marks = config.pop("quantization_config", None)
        if not marks:
            continue
        is_4_bit = marks.get("load_in_4bit") or marks.get("_load_in_4bit")
        if not (is_4_bit and marks.get("bnb_4bit_quant_type") == "nf4" and part in spec.streamed_parts):
            raise UserError(
                f"The {part} of {label} is quantised, and of such folders nbtrain reads only a transformer's in"
                " bitsandbytes' NF4. Give the original model.",
                code="already_quantized",
            )
        packings[part] = NF4
    return packings


def config_model_of(job: Job) -> Base | None:
    """Return the model that `config_from` names, which gives a single file its configs and tokenizers, or None."""
    if not job.config_from:
        return None
    model = describe_named(job.config_from, job.replace(model=job.config_from, config_from=None, revision=None))
    if model.single_file or model.link:
        raise UserError("config_from has to be a model in diffusers' layout: a folder or a Hub id.")
    return model


def _describe_on_hub(hub: HubLocation, job: Job) -> Base:
    if not hub.file:
        names = downloads.list_files(hub, _is_enough_to_describe)
        if downloads.index_among(names):
            known = {part for spec in FAMILIES.values() for part in spec.configs}
            parts = sorted(part for part in known if downloads.names_in(part, names))
            configs_folder = downloads.download_parts(hub, parts)
            return replace(describe_folder(configs_folder, hub.repo), hub=hub, folder=None)
        hub = downloads.only_file(hub, names, "a diffusers model", SUPPORTED)
    base = describe_file(downloads.header(hub), f"{hub.repo}/{hub.file}", job, config_model_of(job))
    return replace(base, hub=hub)


def _is_enough_to_describe(names: list[str]) -> bool:
    """Return whether these of a repo's files are all that describing it needs."""
    if not downloads.index_among(names):
        return any(name.endswith(SUFFIXES) for name in names)
    folders = {name.rpartition("/")[0] for name in names}
    return any(folders.issuperset(spec.configs.keys() - set(spec.optional_folders)) for spec in FAMILIES.values())
