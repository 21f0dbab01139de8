"""Bring a run's record from format 1 to format 2. The defaults are that release's, and must never change."""

from __future__ import annotations

from typing import Any

from nbtrain.core.files import digest
from nbtrain.core.secrets import without_tokens
from nbtrain.settings.defaults import is_practice

_PLAIN: dict[str, Any] = {
    **dict.fromkeys(["prior_teacher", "flip", "dora", "train_text_encoder", "ema", "compile"], False),
    **dict.fromkeys(["generate_class_images", "buckets", "safety_checker"], True),
    **dict.fromkeys(["prior_weight", "class_guided_share", "repeats", "max_grad_norm"], 1),
    **dict.fromkeys(["batch_size", "gradient_accumulation"], 1),
    **dict.fromkeys(["caption_dropout", "noise_offset", "seed"], 0),
    **{"method": "lora", "targets": "attention", "quantize": "none", "lr_schedule": "constant", "split": "train"},
    **{"rank": 4, "guidance": 7.5, "sample_steps": 20, "ema_decay": 0.9999, "weight_decay": 0.01, "preview_every": 100},
}
_BY_METHOD: dict[str, dict[str, Any]] = {
    "lora": {
        "learning_rate": 1e-4,
        "steps": 500,
        "num_class_images": 100,
        "checkpoint_every": 100,
        "checkpoint_minutes": 4,
    },
    "full": {
        "learning_rate": 5e-6,
        "steps": 400,
        "num_class_images": 200,
        "checkpoint_every": 0,
        "checkpoint_minutes": 15,
    },
}
_FLUX = {"rank": 16, "sample_steps": 28, "num_class_images": 24}
_BY_FAMILY = {"flux2-klein": _FLUX | {"guidance": 4.0}, "flux1": _FLUX | {"guidance": 3.5}}
_PRACTICE = {"rank": 8, "steps": 400, "num_class_images": 64, "guidance": 3.0, "sample_steps": 12}
_DECIDE_THE_WEIGHTS = (
    *("prompt", "class_prompt", "method", "rank", "alpha", "targets", "dora", "train_text_encoder", "ema", "seed"),
    *("batch_size", "gradient_accumulation", "buckets", "flip", "quantize", "num_class_images", "prior_teacher"),
    *("prior_weight", "caption_dropout", "ema_decay", "learning_rate", "text_encoder_learning_rate", "lr_schedule"),
    *("warmup_steps", "weight_decay", "max_grad_norm", "min_snr_gamma", "noise_offset"),
)


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the record without any access tokens, and with one segment that stands for all its training."""
    job = without_tokens(stored["job"])
    photos_hash = digest(list(stored["photos"].values()))
    # Two copies of a run get the same segment if all that decides the weights is the same.
    settings = [job[name] for name in _DECIDE_THE_WEIGHTS]
    segment_id = digest(stored["id"], settings, photos_hash, stored["base"]["identity"], stored["resolution"])[:12]
    if "given" not in stored:
        stored = stored | {"given": _given(job, stored["base"]["family"])}
    return stored | {
        "format": 2,
        "job": job,
        "lineage": [{"id": segment_id, "adopted": []}],
        "photos_mark": photos_hash,
    }


def _given(job: dict[str, Any], family: str) -> list[str]:
    """Return the settings of a recorded job that differ from that release's defaults."""
    defaults = _PLAIN | _BY_METHOD[job["method"]] | _BY_FAMILY.get(family, {})
    if job["class_prompt"]:
        defaults["steps"] = 800
    if is_practice(job["model"]):
        defaults |= _PRACTICE
        defaults["learning_rate"] = {"lora": 3e-3, "full": 2e-4}[job["method"]]
    if job["prior_teacher"]:
        defaults["num_class_images"] = 16
    if job["optimizer"] == "prodigy":
        defaults["learning_rate"] = 1.0
    defaults["alpha"] = job["rank"]

    given = []
    for name, value in job.items():
        if name in defaults:
            if value != defaults[name]:
                given.append(name)
        elif value not in (None, "auto", [], {}):
            given.append(name)
    return sorted(given)
