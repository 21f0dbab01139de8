"""Build an exported file's metadata, with the keys that image UIs read."""

from __future__ import annotations

import json
from pathlib import Path, PureWindowsPath

from nbtrain.data.captions.subject_prompts import subject_prompts
from nbtrain.data.captions.triggers import trigger_words
from nbtrain.loras.privacy import BASE_NAME_KEY, TAGS_KEY, TAGS_WANTED_KEY, THUMBNAIL_KEY
from nbtrain.publishing.caveats import caveats
from nbtrain.publishing.gallery import thumbnail
from nbtrain.runs.record import Record
from nbtrain.worker.context import Context

_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v"}
_OPTIMIZERS = {"muon": "nbtrain.Muon", "prodigy": "prodigyopt.prodigy.Prodigy"}
"""A file without `ss_optimizer` is taken to be AdamW's."""


def of_model(context: Context) -> dict[str, str]:
    """Return the ModelSpec metadata that every exported file has."""
    base = context.family.base
    side = context.setup.resolution
    prompts = subject_prompts(context.job)
    return _without_blanks(
        {
            "format": "pt",
            "modelspec.sai_model_spec": "1.0.0",
            "modelspec.architecture": base.spec.architecture(base.configs),
            "modelspec.implementation": base.spec.implementation_link,
            # Not the run's name, so that the same training gives the same file in any folder.
            "modelspec.title": next(iter(prompts), f"A fine-tune of {base.family}"),
            "modelspec.resolution": f"{side}x{side}",
            "modelspec.prediction_type": _PREDICTIONS.get(base.prediction_type, ""),
            "modelspec.trigger_phrase": ", ".join(trigger_words(context.job)),
        }
    )


def of_adapter(context: Context, record: Record, step: int, run: Path) -> dict[str, str]:
    """Return the metadata that any adapter's file has: ModelSpec's keys, and the training settings under kohya's."""
    job = context.job
    base = context.family.base
    text_rate = 0.0
    if job.train_text_encoder:
        text_rate = job.text_encoder_learning_rate or job.learning_rate
    own = {
        "modelspec.usage_hint": " ".join(caveats(record, "lora")),
        "modelspec.trigger_phrase": ", ".join(record.trigger_words),
        THUMBNAIL_KEY: thumbnail(run, record, step),
        BASE_NAME_KEY: _base_name(record),
        "ss_steps": str(step),
        "ss_resolution": str((context.setup.resolution,) * 2),
        "ss_learning_rate": str(job.learning_rate),
        "ss_unet_lr": str(job.learning_rate),
        "ss_text_encoder_lr": str(text_rate),
        "ss_lr_scheduler": job.lr_schedule,
        "ss_optimizer": _OPTIMIZERS.get(job.first_optimizer, ""),
        "ss_clip_skip": str(job.clip_skip or ""),
        "modelspec.encoder_layer": str(job.clip_skip or ""),
    }
    if job.is_fast:
        own["nbtrain_recipe"] = "fast"
    if job.tags_in_file and record.tags:
        own[TAGS_KEY] = json.dumps({"photos": record.tags})
        own[TAGS_WANTED_KEY] = "true"
    return base.spec.lora_metadata | of_model(context) | _without_blanks(own)


def _base_name(record: Record) -> str:
    """Return the base's Hub id, or the name of its file or folder. Never a path."""
    base = record.base
    if base.repo and not base.file:
        return base.repo
    # This splits at both kinds of slash, since the run may come from another system.
    return PureWindowsPath(base.file or record.job["model"]).name


def _without_blanks(metadata: dict[str, str]) -> dict[str, str]:
    return {key: text for key, text in metadata.items() if text}
